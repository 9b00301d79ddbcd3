//! Steps through the readings of a call: each combination of the choices that the rules meet.

use super::node::NodeId;

const MAX_READINGS: usize = 20_000;

/// Bytes compared over all readings, so that a long list beside a long text cannot stall a thread.
const MAX_WORK: usize = 256 << 20;

#[derive(Default)]
pub(super) struct Readings {
    choices: Vec<Choice>,
    done: usize,
    work: usize,
}

struct Choice {
    node: NodeId,
    options: usize,
    chosen: usize,
}

#[derive(Debug)]
pub struct TooManyReadings;

impl Readings {
    /// Which of a node's options this reading takes.
    pub fn pick(&mut self, node: NodeId, options: usize) -> usize {
        let met =
            self.choices.iter().find(|choice| (choice.node, choice.options) == (node, options));
        met.map(|choice| choice.chosen).unwrap_or_else(|| {
            self.choices.push(Choice { node, options, chosen: 0 });
            0
        })
    }

    pub fn charge(&mut self, bytes: usize) {
        self.work = self.work.saturating_add(bytes);
    }

    pub fn advance(&mut self) -> Result<bool, TooManyReadings> {
        while let Some(choice) = self.choices.last_mut() {
            choice.chosen += 1;
            if choice.chosen < choice.options {
                self.done += 1;
                let affordable = self.done < MAX_READINGS && self.work < MAX_WORK;
                return if affordable { Ok(true) } else { Err(TooManyReadings) };
            }
            self.choices.pop();
        }
        *self = Self::default();
        Ok(false)
    }
}
