//! Passes the payload of each WebSocket frame through a filter, and keeps the framing as it is.

use bytes::Bytes;

use super::Filter;
use crate::model::Refusal;

/// One direction of a WebSocket. Its filters must keep lengths.
///
/// Each frame has a filter of its own, so nothing is held back past a frame's end.
pub struct Frames<F> {
    new_filter: F,
    /// The start of the next frame's head.
    head: Vec<u8>,
    frame: Option<Frame>,
}

struct Frame {
    filter: Filter,
    remaining: u64,
    /// The masking key, rotated to the next byte to be read, and to be written.
    read_key: [u8; 4],
    write_key: [u8; 4],
}

impl<F: Fn() -> Result<Filter, Refusal>> Frames<F> {
    pub fn new(new_filter: F) -> Self {
        Self { new_filter, head: Vec::new(), frame: None }
    }

    /// Takes in a piece of the stream, and gives what can be passed on.
    pub fn feed(&mut self, mut bytes: Bytes) -> Result<Bytes, Refusal> {
        let mut passed = Vec::with_capacity(bytes.len());
        while !bytes.is_empty() {
            let Some(frame) = &mut self.frame else {
                self.head.extend(bytes.split_to(1));
                if let Some((length, key)) = read_head(&self.head) {
                    passed.append(&mut self.head);
                    if length > 0 {
                        let filter = (self.new_filter)()?;
                        self.frame = Some(Frame {
                            filter,
                            remaining: length,
                            read_key: key,
                            write_key: key,
                        });
                    }
                }
                continue;
            };
            let part = bytes.split_to(frame.remaining.min(bytes.len() as u64) as usize);
            frame.remaining -= part.len() as u64;
            frame.filter.push(toggle_mask(part, &mut frame.read_key));
            if frame.remaining == 0 {
                frame.filter.finish();
            }
            while let Some(clean) = frame.filter.pull()? {
                passed.extend_from_slice(&toggle_mask(clean, &mut frame.write_key));
            }
            self.frame.take_if(|frame| frame.remaining == 0);
        }
        Ok(passed.into())
    }
}

/// The payload's length and masking key, once all of the head is there (RFC 6455, section 5.2).
fn read_head(head: &[u8]) -> Option<(u64, [u8; 4])> {
    let (&[_, second], rest) = head.split_first_chunk()?;
    let (length, rest) = match second & 0x7f {
        126 => rest.split_first_chunk().map(|(n, rest)| (u16::from_be_bytes(*n).into(), rest))?,
        127 => rest.split_first_chunk().map(|(n, rest)| (u64::from_be_bytes(*n), rest))?,
        short => (short.into(), rest),
    };
    Some((length, if second & 0x80 == 0 { [0; 4] } else { *rest.first_chunk()? }))
}

fn toggle_mask(bytes: Bytes, key: &mut [u8; 4]) -> Bytes {
    if *key == [0; 4] {
        return bytes;
    }
    let toggled = bytes.iter().zip(key.iter().cycle()).map(|(byte, key)| byte ^ key).collect();
    key.rotate_left(bytes.len() % 4);
    toggled
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_pass_unchanged_however_they_are_split() {
        let stream = [
            &[0x81, 0x85, 1, 2, 3, 4][..],
            b"hello",
            &[0x89, 0x00],
            &[0x82, 0x7e, 0x01, 0x00],
            &[7; 256],
            &[0x82, 0xff, 0, 0, 0, 0, 0, 0, 0, 3, 9, 8, 7, 6],
            b"end",
        ]
        .concat();
        for size in 1..20 {
            let mut frames = Frames::new(|| Ok(Filter::default()));
            let pieces = stream.chunks(size).map(|piece| frames.feed(piece.to_vec().into()));
            assert_eq!(pieces.flat_map(Result::unwrap).collect::<Vec<_>>(), stream);
            assert!(frames.frame.is_none() && frames.head.is_empty());
        }
    }
}
