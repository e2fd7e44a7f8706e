//! Running tasks: one thread for all of them, and a pool for whatever can block.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::runtime::{Builder, Runtime};

/// Under `run`, each container has a pool thread that copies its output.
const MOST_POOL_THREADS: usize = 1 << 16;

pub struct Executor(Runtime);

impl Executor {
    pub fn new() -> Result<Self> {
        let mut builder = Builder::new_current_thread();
        builder.enable_all().max_blocking_threads(MOST_POOL_THREADS);
        let runtime = builder.thread_keep_alive(Duration::from_secs(1)).build();
        runtime.map(Self).context("cannot set up an event loop")
    }

    /// Runs `future`, and the tasks that it spawns, on this thread. They end with it.
    pub fn run<T>(self, future: impl Future<Output = T>) -> T {
        let result = self.0.block_on(future);
        // A pool thread may be stuck in a dead file system for good.
        self.0.shutdown_background();
        result
    }
}
