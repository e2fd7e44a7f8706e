//! Chooses the work for each of the kernel's requests, and does it for those that are passed on.

use super::super::nodes::Name;
use super::super::turns::{Access, Subject};
use super::super::wire::{
    Errno, ROOT, Reply, Request, attr_out, errno, hard_link, mkdir, mknod, opcode, open, poll,
    rename, setxattr,
};
use super::job::{Job, Step, survived};

impl Job {
    /// Answers a request, whatever happens to the utility meanwhile.
    pub async fn serve(&self, request: Request) {
        self.caller.set(request.caller());
        let _node = self.hold(request.node());
        let result = self.dispatch(&request).await;
        let mut state = self.state();
        let is_failed =
            state.files.by_node.get(&request.node()).is_some_and(|it| it.failure.is_some());
        // On ESTALE the kernel walks the path again, and finds what the store has now.
        let is_by_path = is_failed && request.handle().is_none();
        let answer = result.map_err(|errno| if is_by_path { errno::STALE } else { errno });
        state.answer(self.id, answer.map(|()| Reply::empty()));
    }

    /// Does a request's work. That answers the kernel, unless the answer is empty or an error.
    async fn dispatch(&self, request: &Request) -> Result<(), Errno> {
        use opcode::*;
        let code = request.opcode();
        let _handle = match request.handle() {
            Some(handle) => {
                let is_alone = matches!(code, RELEASE | RELEASEDIR | READDIR | READDIRPLUS);
                let access = if is_alone { Access::Exclusive } else { Access::Shared };
                Some(self.turn(Subject::Handle(handle), access).await?)
            }
            None => None,
        };
        let name = |size| Name::new(request.node(), request.names(size).next().unwrap_or_default());
        match code {
            LOOKUP => self.lookup(&name(0)).await,
            GETATTR => self.get_attributes(request).await,
            READ | READLINK | STATFS | GETXATTR | LISTXATTR | ACCESS | LSEEK | GETLK | POLL
            | IOCTL | SETXATTR | REMOVEXATTR => self.pass_through(request).await,
            WRITE => Box::pin(self.write(request)).await,
            SETATTR | FALLOCATE | COPY_FILE_RANGE => Box::pin(self.change(request)).await,
            FSYNC | FSYNCDIR | FLUSH => Box::pin(self.store(request)).await,
            OPEN | OPENDIR => Box::pin(self.open(request)).await,
            RELEASE | RELEASEDIR => Box::pin(self.release(request)).await,
            READDIR | READDIRPLUS => Box::pin(self.read_directory(request)).await,
            SETLK | SETLKW => Box::pin(self.lock(request)).await,
            CREATE => Box::pin(self.create(request, &name(open::CREATE_SIZE))).await,
            MKNOD => Box::pin(self.make(request, &name(mknod::SIZE))).await,
            MKDIR => Box::pin(self.make(request, &name(mkdir::SIZE))).await,
            SYMLINK => Box::pin(self.make(request, &name(0))).await,
            LINK => Box::pin(self.make(request, &name(hard_link::SIZE))).await,
            UNLINK | RMDIR => Box::pin(self.remove(request, &name(0))).await,
            RENAME => Box::pin(self.rename(request, rename::OLD_SIZE)).await,
            RENAME2 => Box::pin(self.rename(request, rename::SIZE)).await,
            DESTROY => Ok(()),
            // The kernel does without, as it does for a utility that lacks them.
            _ => Err(errno::NOSYS),
        }
    }

    async fn get_attributes(&self, request: &Request) -> Result<(), Errno> {
        let work = async || self.perform(self.address(request).await?).await;
        let mut reply = self.attempt(work).await?;
        self.state().observe(request.node(), &mut reply.body_mut()[attr_out::ATTR]);
        self.answer(reply);
        Ok(())
    }

    /// Serves a request that changes none of the relay's tables.
    async fn pass_through(&self, request: &Request) -> Result<(), Errno> {
        if request.opcode() == opcode::POLL
            && let Some(handle) = request.handle()
            && let Some(handle) = self.state().files.handles.get_mut(&handle)
        {
            handle.waiter = Some(request.get(poll::WAITER));
        }
        let reply = self.attempt(async || self.pass_once(request).await).await?;
        self.answer(reply);
        Ok(())
    }

    async fn pass_once(&self, request: &Request) -> Step<Reply> {
        let (code, is_in_doubt) = (request.opcode(), self.is_in_doubt());
        if is_in_doubt && code == opcode::IOCTL {
            return Err(errno::IO.into());
        }
        let addressed = match survived(self.address(request).await)? {
            Err(_) if code == opcode::STATFS => request.clone().on(ROOT),
            addressed => addressed?,
        };
        let makes = || request.get(setxattr::FLAGS) & setxattr::CREATE != 0;
        match survived(self.perform(addressed).await)? {
            Err(errno::EXIST) if is_in_doubt && code == opcode::SETXATTR && makes() => {
                Ok(Reply::empty())
            }
            Err(errno::NODATA) if is_in_doubt && code == opcode::REMOVEXATTR => Ok(Reply::empty()),
            result => Ok(result?),
        }
    }
}
