//! Seeded applies, edits and deletes on `serve`, with faults at random points.
//!
//! `CRASH_SEED` and `CRASH_SEQUENCES` choose other and longer runs; see `docs/testing.md`.

mod fault;
mod leftovers;
mod slot;
mod world;

use std::time::Duration;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::sandbox::sandbox;
use fault::{Fault, OF_COPIES};
use slot::{SLOTS, Slot};
use world::World;

const KILLS: usize = 200;
const SEQUENCES: usize = 20;

fn setting(name: &str) -> Option<usize> {
    std::env::var(name).ok().map(|number| number.parse().unwrap())
}

struct Dice(TestRng);

impl Dice {
    fn new() -> Self {
        let mut seed = [0; 32];
        seed[..8].copy_from_slice(&(setting("CRASH_SEED").unwrap_or(1) as u64).to_le_bytes());
        Self(TestRng::from_seed(RngAlgorithm::ChaCha, &seed))
    }

    fn below(&mut self, limit: usize) -> usize {
        self.0.next_u32() as usize % limit
    }

    fn pick<T: Copy>(&mut self, all: &[T]) -> T {
        all[self.below(all.len())]
    }

    /// Mostly short, as most of a node's steps come early.
    fn pause(&mut self) -> Duration {
        Duration::from_micros((self.below(500) * self.below(500)) as u64)
    }
}

#[test]
fn serve_converges_after_a_kill_at_any_point() {
    sandbox(|sandbox| {
        let (mut world, mut dice) = (World::new(sandbox), Dice::new());
        for _ in 0..KILLS {
            let slot = dice.pick(&SLOTS);
            world.change(slot, !world.wants(slot), Fault::KillNode, dice.pause());
            let pods = world.converge();
            let restarts = |pod: &serde_json::Value| {
                pod["status"]["containerStatuses"][0]["restartCount"] != 0
            };
            assert!(!pods.iter().any(restarts), "{pods:#?}");
        }
        world.end();
    });
}

#[test]
fn each_call_of_snapshots_and_expansion_may_fail_or_hang_around_a_kill() {
    sandbox(|sandbox| {
        let (mut world, mut dice) = (World::new(sandbox), Dice::new());
        for call in OF_COPIES {
            for fault in [Fault::Refuse(call), Fault::Doubt(call), Fault::Hang(call, true)] {
                let (grows, deletes) = (call.contains("Expand"), call.starts_with("Delete"));
                if grows || deletes {
                    world.change(Slot::Copied, true, Fault::None, Duration::ZERO);
                    world.converge();
                }
                world.change(Slot::Copied, !deletes, fault, Duration::ZERO);
                world.await_fault(call);
                world.change(Slot::Copied, dice.below(2) == 0, Fault::KillNode, dice.pause());
                world.converge();
                world.empty();
            }
        }
        world.end();
    });
}

#[test]
fn no_sequence_of_faults_loses_data_or_leaves_anything() {
    sandbox(|sandbox| {
        let (mut world, mut dice) = (World::new(sandbox), Dice::new());
        for sequence in 0..setting("CRASH_SEQUENCES").unwrap_or(SEQUENCES) {
            println!("sequence {sequence}");
            // With few slots, the steps meet each other's work.
            let slots = [dice.pick(&SLOTS), dice.pick(&SLOTS)];
            for _ in 0..2 + dice.below(5) {
                let slot = dice.pick(&slots);
                let applies = !world.wants(slot) || dice.below(2) == 0;
                world.change(slot, applies, Fault::random(&mut dice, slot), dice.pause());
            }
            world.await_deletions();
            world.converge();
            world.empty();
        }
        world.end();
    });
}
