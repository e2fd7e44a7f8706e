//! The job that brings each new utility to where the last one was, and sees it off again.

use super::super::journal::StoredBy;
use super::super::nodes::NodeId;
use super::super::wire::{HANDLE, Request, errno, opcode};
use super::Report;
use super::handles::release_request;
use super::job::{Fault, Job, Step, survived};
use super::state::{Closing, Phase};

/// The number of the DESTROY, which no call has had.
const LAST_NUMBER: u64 = 1 << 61;

impl Job {
    pub async fn attend_utilities(&self) {
        loop {
            let kernel_init = self
                .until(|state| {
                    state.kernel_init.clone().filter(|_| state.phase == Phase::Restoring)
                })
                .await;
            self.begin();
            let epoch = self.state().epoch;
            if let Err(Fault::Errno(errno)) = self.attend(&kernel_init).await {
                let error = std::io::Error::from_raw_os_error(errno);
                self.state()
                    .reports
                    .push(Report::Failed(format!("the mount does not answer: {error}")));
            }
            self.until(|state| (state.epoch != epoch).then_some(())).await;
        }
    }

    /// Attends one utility, from its INIT to its DESTROY.
    async fn attend(&self, kernel_init: &Request) -> Step<()> {
        self.subject.set(0);
        if let Err(reason) = self.shake_hands(kernel_init).await? {
            self.state().reports.push(Report::Refused(reason));
            return Ok(());
        }
        self.restore_files(true).await?;
        self.subject.set(0);
        self.check_recent_names().await?;
        {
            let mut state = self.state();
            (state.phase, state.down_since, state.is_overdue) = (Phase::Serving, None, false);
            state.reports.push(Report::Ready);
            state.wake_pollers();
            state.wake_all();
        }
        // Now rather than at their next use, when another client may rightly have changed them.
        self.restore_files(false).await?;
        self.await_closing().await?;
        self.close_files().await?;
        // Not every utility answers, so the end of its socket follows in any case.
        let mut state = self.state();
        state.link.post(Request::new(opcode::DESTROY, 0, 0).numbered(LAST_NUMBER));
        state.reports.push(Report::Drained);
        Ok(())
    }

    fn open_nodes(&self) -> Vec<NodeId> {
        self.state().files.by_node.keys().copied().collect()
    }

    async fn restore_files(&self, only_urgent: bool) -> Step<()> {
        for node in self.open_nodes() {
            let is_urgent = self.state().files.by_node.get(&node).map(|file| file.is_urgent());
            if is_urgent != Some(only_urgent) {
                continue;
            }
            if !only_urgent && self.state().closing.is_some() {
                break;
            }
            self.subject.set(node);
            let _hold = self.hold(node);
            // A file that is lost has been reported. Any other is tried again at its next use.
            let _ = survived(self.restore(node).await)?;
            self.acquit();
        }
        Ok(())
    }

    /// Waits until the utility has to end, and no request is at work with it.
    async fn await_closing(&self) -> Step<()> {
        let epoch = self.state().epoch;
        self.until(|state| {
            let is_quiet = match state.closing {
                _ if state.epoch != epoch => return Some(Err(Fault::Crash)),
                Some(Closing::Restart) => state.working == 0,
                Some(Closing::Unmounted) => state.working == 0 && state.files.handles.is_empty(),
                None => false,
            };
            is_quiet.then(|| {
                (state.phase, state.down_since) = (Phase::Leaving, Some(state.now));
                Ok(())
            })
        })
        .await
    }

    /// Has the utility store and close every file, which the relay keeps open for its successor.
    async fn close_files(&self) -> Step<()> {
        let mut has_stored_all = true;
        for node in self.open_nodes() {
            self.subject.set(node);
            let file = self.state().files.by_node.get(&node).map(|it| it.handles.clone());
            for id in file.unwrap_or_default() {
                let found = self
                    .state()
                    .files
                    .handles
                    .get(&id)
                    .map(|it| (it.can_write(), release_request(id, it)));
                let Some((can_write, release)) = found else { continue };
                // Of a handle that it has never been given, the utility stores nothing.
                has_stored_all &= !can_write
                    || self.remote_handle(id).is_ok()
                    || self
                        .state()
                        .files
                        .by_node
                        .get(&node)
                        .is_none_or(|it| it.journal().is_empty());
                if can_write && let Err(errno) = survived(self.store_for_restart(&release).await)? {
                    let cause = format!(
                        "it could not be stored: {}",
                        std::io::Error::from_raw_os_error(errno)
                    );
                    has_stored_all = false;
                    let mut state = self.state();
                    // With a journal, the successor gets its chance.
                    if state.config.stored_by == StoredBy::WRITE {
                        state.fail(node, errno::IO, &cause);
                    }
                }
                self.close_remote(&release).await?;
            }
        }
        self.state().has_stored_all |= has_stored_all;
        Ok(())
    }

    async fn store_for_restart(&self, release: &Request) -> Step<()> {
        let (node, id) = (release.node(), release.get(HANDLE));
        let Ok(handle) = survived(self.remote_handle(id))? else { return Ok(()) };
        let keeps_journal = {
            let state = self.state();
            let Some(file) = state.files.by_node.get(&node).filter(|it| it.failure.is_none())
            else {
                return Ok(());
            };
            // A utility that stores at close may only be able to write a file from its start.
            state.config.stored_by.close && file.journal().is_whole_file()
        };
        if keeps_journal {
            self.sync_handle(self.connect(node).await?, handle, StoredBy::BOTH).await
        } else {
            self.store_handle(node, id, StoredBy::BOTH).await
        }
    }
}
