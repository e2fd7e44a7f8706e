//! How far an open directory has been read, in terms that outlast a utility.
//!
//! A utility's offsets mean nothing to its successor. So the kernel gets positions 1, 2, 3 and so
//! on. A successor lists from the start, and the names that were given already are left out.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

/// The utility's offset of a name that an earlier utility gave.
const UNKNOWN: u64 = 0;

#[derive(Default)]
pub struct Listing {
    /// For each position, the hash of its name and the utility's offset of what follows it.
    given: Vec<(u64, u64)>,
    /// The hashes of the names to leave out.
    skipped: HashSet<u64>,
    hasher: RandomState,
    /// Where the next name goes.
    position: usize,
}

impl Listing {
    /// Moves to a position, and returns the utility's offset to read from. Returns `None` for a
    /// position that was never given.
    pub fn seek(&mut self, position: u64) -> Option<u64> {
        let before = self.given.get(..usize::try_from(position).ok()?)?;
        self.position = before.len();
        let offset = before.last().map_or(UNKNOWN, |&(_, offset)| offset);
        if offset == UNKNOWN {
            self.skipped = before.iter().map(|&(hash, _)| hash).collect();
        }
        Some(offset)
    }

    /// Takes the utility's next name. Returns the position after it, unless it is to be left out.
    pub fn advance(&mut self, name: &[u8], offset: u64) -> Option<u64> {
        let hash = self.hasher.hash_one(name);
        if self.skipped.contains(&hash) {
            return None;
        }
        match self.given.get_mut(self.position) {
            Some(slot) => *slot = (hash, offset),
            None => self.given.push((hash, offset)),
        }
        self.position += 1;
        Some(self.position as u64)
    }

    pub fn disconnect(&mut self) {
        self.given.iter_mut().for_each(|(_, offset)| *offset = UNKNOWN);
    }

    pub fn len(&self) -> usize {
        self.given.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_successor_with_another_order_gives_each_name_once() {
        let mut listing = Listing::default();
        assert_eq!(listing.seek(0), Some(0));
        let first = [(b"a", 10), (b"b", 20), (b"c", 30)].map(|(it, at)| listing.advance(it, at));
        assert_eq!(first, [Some(1), Some(2), Some(3)]);
        assert_eq!(listing.seek(2), Some(20));

        listing.disconnect();
        assert_eq!(listing.seek(2), Some(0));
        assert_eq!([listing.advance(b"b", 7), listing.advance(b"c", 8)], [None, Some(3)]);
        assert_eq!(listing.seek(3), Some(8));
        assert_eq!([listing.advance(b"a", 9), listing.advance(b"d", 10)], [None, Some(4)]);
        assert_eq!(listing.seek(5), None);

        assert_eq!(listing.seek(0), Some(0));
        assert_eq!(listing.advance(b"b", 7), Some(1));
    }
}
