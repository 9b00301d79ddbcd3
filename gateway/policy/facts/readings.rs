//! Steps through the readings of a call, like an odometer whose wheels appear as they are met.

use super::node::NodeId;

const MOST_READINGS: usize = 20_000;

/// Bytes compared over all readings, so that a long list beside a long text cannot stall a thread.
const MOST_WORK: usize = 256 << 20;

#[derive(Default)]
pub(super) struct Readings {
    wheels: Vec<Wheel>,
    done: usize,
    work: usize,
}

struct Wheel {
    node: NodeId,
    options: usize,
    chosen: usize,
}

#[derive(Debug)]
pub struct TooManyReadings;

impl Readings {
    /// Which of a node's options this reading takes.
    pub fn pick(&mut self, node: NodeId, options: usize) -> usize {
        let met = self.wheels.iter().find(|wheel| (wheel.node, wheel.options) == (node, options));
        met.map(|wheel| wheel.chosen).unwrap_or_else(|| {
            self.wheels.push(Wheel { node, options, chosen: 0 });
            0
        })
    }

    pub fn charge(&mut self, bytes: usize) {
        self.work = self.work.saturating_add(bytes);
    }

    pub fn advance(&mut self) -> Result<bool, TooManyReadings> {
        while let Some(wheel) = self.wheels.last_mut() {
            wheel.chosen += 1;
            if wheel.chosen < wheel.options {
                self.done += 1;
                let affordable = self.done < MOST_READINGS && self.work < MOST_WORK;
                return if affordable { Ok(true) } else { Err(TooManyReadings) };
            }
            self.wheels.pop();
        }
        *self = Self::default();
        Ok(false)
    }
}
