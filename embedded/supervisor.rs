//! Starts the utility when the driver says so, and reports its end. It is PID 1 of a mounter pod, or
//! a process of the host under `mountlet mount`, which then is its driver.
//!
//! `supervise WAIT_SECONDS MODE [HOOK COUNT SECONDS COMMAND...]... -- SECRET_KEY... -- COMMAND...`,
//! where `COUNT` is that of the hook's further arguments. It also holds the FUSE descriptors, so
//! that they outlive the driver, and hands them back to the next one.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::driver::{Absent, Driver, POD_DIR, is_in_pod};
use crate::hook::Run;
use crate::lifeline::Lifeline;
use crate::protocol::{Hook, Message, SECRETS};
use crate::sys;
use crate::utility::Utility;

/// The wait status of a command that cannot be run, as a shell gives it.
const NOT_RUN: i32 = 127 << 8;

pub fn main(arguments: &[OsString]) -> io::Result<()> {
    let config = Config::parse(arguments).ok_or(io::ErrorKind::InvalidInput)?;
    sys::adopt_orphans()?;
    let mut supervisor = Supervisor {
        config,
        signals: sys::signals_as_file()?,
        driver: Driver::connect(),
        utility: None,
        runs: BTreeMap::new(),
        pre_unmount: PreUnmount::NotDue,
        is_relayed: false,
        held: BTreeMap::new(),
        unserved_since: Instant::now(),
        farewell: None,
        is_finished: false,
        is_end_planned: false,
        is_leaving: false,
    };
    supervisor.greet();
    while !supervisor.is_leaving || supervisor.utility.is_some() {
        if supervisor.sleep()? {
            supervisor.hear_driver();
        }
        supervisor.hear_signals();
        supervisor.tend_utility();
    }
    if !supervisor.is_finished {
        // Of a pod that has succeeded, the kubelet does not say that it was evicted.
        std::process::exit(128 + i32::from(sys::SIGTERM));
    }
    Ok(())
}

struct Config<'a> {
    wait_limit: Duration,
    is_privileged: bool,
    /// The arguments of the `hook` job, which start with the time limit.
    hooks: BTreeMap<Hook, &'a [OsString]>,
    secret_keys: &'a [OsString],
    command: (&'a OsString, &'a [OsString]),
}

impl<'a> Config<'a> {
    fn parse(mut rest: &'a [OsString]) -> Option<Self> {
        let wait_limit = seconds(rest.split_off_first()?)?;
        let is_privileged = rest.split_off_first()? == "Privileged";
        let mut hooks = BTreeMap::new();
        while let Some(hook) = Hook::named(rest.split_off_first()?.to_str()?) {
            let count = rest.split_off_first()?.to_str()?.parse().ok()?;
            hooks.insert(hook, rest.split_off(..count)?);
        }
        let secret_keys = rest.split_off(..rest.iter().position(|argument| argument == "--")?)?;
        Some(Self {
            wait_limit,
            is_privileged,
            hooks,
            secret_keys,
            command: rest[1..].split_first()?,
        })
    }

    fn environment(&self) -> Vec<(OsString, OsString)> {
        let folder = Path::new(&*POD_DIR).join(SECRETS);
        let secret = |key: &OsString| {
            Some((key.clone(), OsString::from_vec(fs::read(folder.join(key)).ok()?)))
        };
        let own = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
        let mut path = [format!("{}/bin", *POD_DIR).into(), own];
        if self.is_privileged {
            // The shim stands in only for a `fusermount` that the image lacks.
            path.reverse();
        }
        let path = path.join(":".as_ref());
        self.secret_keys.iter().filter_map(secret).chain([("PATH".into(), path)]).collect()
    }
}

fn seconds(argument: &OsString) -> Option<Duration> {
    argument.to_str()?.parse().ok().map(Duration::from_secs)
}

struct Supervisor<'a> {
    config: Config<'a>,
    signals: File,
    driver: Result<Driver, Absent>,
    utility: Option<Utility>,
    runs: BTreeMap<Hook, Run>,
    pre_unmount: PreUnmount,
    is_relayed: bool,
    held: BTreeMap<u32, OwnedFd>,
    unserved_since: Instant,
    /// How the utility ended after the unmount, for a driver that was away.
    farewell: Option<Message>,
    /// The volume is being unmounted, so the pod has done its job.
    is_finished: bool,
    /// The utility is to be drained, and then to end.
    is_end_planned: bool,
    is_leaving: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum PreUnmount {
    NotDue,
    /// It waits until a relay has closed all files.
    Due,
    Running {
        were_files_closed: bool,
    },
}

impl Supervisor<'_> {
    /// Sleeps until something happens, and returns whether there is news of the driver.
    fn sleep(&mut self) -> io::Result<bool> {
        // Without a driver, nobody else would end the wait of a dead utility's callers.
        let running = self.utility.as_ref().map(|utility| utility.generation);
        let is_deserted = self.driver.is_err() && self.held.keys().any(|&it| Some(it) != running);
        let left = self.config.wait_limit.saturating_sub(self.unserved_since.elapsed());
        if is_deserted && left.is_zero() {
            self.held.retain(|&generation, _| Some(generation) == running);
        }
        let (driver, patience) = match &self.driver {
            Ok(driver) => (Some(driver.fd()), None),
            Err(absent) => (absent.fd(), absent.patience()),
        };
        let draining = self.utility.as_ref().and_then(Utility::patience);
        let limit = [patience, draining, is_deserted.then_some(left)].into_iter().flatten().min();
        let fds = self.utility.iter().flat_map(Utility::fds).chain([self.signals.as_fd()]);
        let ready = sys::ready(fds.chain(self.runs.values().map(Run::fd)).chain(driver), limit)?;
        Ok(driver.is_none_or(|driver| ready.contains(&driver.as_raw_fd())))
    }

    fn hear_driver(&mut self) {
        let Some((message, fd)) = self.driver.as_ref().ok().and_then(Driver::receive) else {
            self.driver = Driver::connect();
            return self.greet();
        };
        match (message, &mut self.utility) {
            (Some(Message::Hold(generation)), _) => self.held.extend(fd.map(|fd| (generation, fd))),
            (Some(Message::Release(generation)), _) => drop(self.held.remove(&generation)),
            (Some(Message::Start(generation)), None) => self.start(generation),
            (Some(Message::Served), Some(utility)) => {
                utility.is_starting = false;
                let generation = utility.generation;
                let device = utility.watch_servers();
                if utility.has_forked() {
                    self.send(&Message::Forked, None);
                }
                // A privileged utility has opened the device by itself.
                if let Some(device) = device
                    && !self.held.contains_key(&generation)
                {
                    self.send(&Message::Hold(generation), Some(&device));
                    self.held.insert(generation, device);
                }
            }
            (Some(Message::Check), Some(utility)) => utility.check(),
            (Some(Message::Kill), Some(utility)) => utility.kill(),
            (Some(Message::Terminate), Some(_)) => self.begin_planned_end(),
            (Some(Message::Finish), utility) => {
                self.is_finished = true;
                utility.iter_mut().for_each(Utility::finish);
            }
            (Some(Message::Run(Hook::PreUnmount)), _) => self.ask_for_pre_unmount(),
            (Some(Message::Run(hook)), _) => self.run(hook),
            (Some(Message::Relayed), _) => self.is_relayed = true,
            (Some(Message::Lifeline(socket)), Some(utility)) => {
                utility.lifeline = fd.map(|line| Lifeline::new(line, socket));
            }
            _ => {}
        }
    }

    fn greet(&self) {
        for (&generation, device) in &self.held {
            self.send(&Message::Hold(generation), Some(device));
        }
        self.farewell.iter().for_each(|message| self.send(message, None));
        self.send(&Message::Hello(self.utility.as_ref().map(|it| it.generation)), None);
    }

    fn hear_signals(&mut self) {
        let signals = sys::take_signals(&mut self.signals);
        if !self.is_leaving && signals.iter().any(|it| [sys::SIGTERM, sys::SIGINT].contains(it)) {
            self.is_leaving = true;
            self.begin_planned_end();
        }
    }

    fn begin_planned_end(&mut self) {
        let is_serving = |it: &Utility| !it.is_starting && !it.is_finishing;
        // Outside a pod, the next utility finds what this one has cached.
        if !std::mem::replace(&mut self.is_end_planned, true)
            && is_in_pod()
            && self.config.hooks.contains_key(&Hook::PreUnmount)
            && self.utility.as_ref().is_some_and(is_serving)
        {
            self.ask_for_pre_unmount();
        }
    }

    fn start(&mut self, generation: u32) {
        let Config { command, .. } = self.config;
        (self.farewell, self.is_end_planned) = (None, self.is_leaving);
        match Utility::start(generation, command, self.config.environment(), self.is_relayed) {
            Ok(utility) => self.utility = Some(utility),
            Err(error) => {
                let reason = format!("cannot run {}: {error}", command.0.display());
                self.send(&Message::Ended(NOT_RUN, reason), None);
            }
        }
    }

    fn ask_for_pre_unmount(&mut self) {
        if self.pre_unmount == PreUnmount::NotDue {
            self.pre_unmount = PreUnmount::Due;
        }
    }

    /// Starts a hook, unless it runs.
    fn run(&mut self, hook: Hook) {
        if !self.runs.contains_key(&hook) {
            let (mut given, mut environment) = (hook, self.config.environment());
            if hook == Hook::Departure {
                given = Hook::PreUnmount;
                environment.push(("OTHERS_REMAIN".into(), "true".into()));
            }
            let arguments = self.config.hooks.get(&given).copied().unwrap_or_default();
            match Run::start(arguments, environment) {
                Ok(run) => drop(self.runs.insert(hook, run)),
                Err(error) => self.conclude(hook, Err(format!("cannot be started: {error}"))),
            }
        }
    }

    fn tend_hooks(&mut self) {
        for hook in Vec::from_iter(self.runs.keys().copied()) {
            if let Some(verdict) = self.runs.get_mut(&hook).and_then(Run::verdict) {
                self.runs.remove(&hook);
                self.conclude(hook, verdict);
            }
        }
        if self.pre_unmount != PreUnmount::Due {
            return;
        }
        let limit = self.config.hooks.get(&Hook::PreUnmount).and_then(|it| seconds(it.first()?));
        let lifeline = self.utility.as_mut().and_then(|it| it.lifeline.as_mut());
        let closed = lifeline.map_or(Some(true), |it| it.close_files(limit.unwrap_or_default()));
        if let Some(were_files_closed) = closed {
            // The hook may be what ends the server.
            self.utility.iter_mut().for_each(Utility::unwatch_servers);
            self.pre_unmount = PreUnmount::Running { were_files_closed };
            self.run(Hook::PreUnmount);
        }
    }

    fn conclude(&mut self, hook: Hook, mut verdict: Result<(), String>) {
        if hook == Hook::PreUnmount {
            let state = std::mem::replace(&mut self.pre_unmount, PreUnmount::NotDue);
            if state == (PreUnmount::Running { were_files_closed: false }) {
                verdict = verdict.and(Err("ran before the utility had closed all files".into()));
            }
        }
        self.send(&Message::Ran(hook, verdict), None);
    }

    fn tend_utility(&mut self) {
        let ended = match &mut self.utility {
            Some(utility) => utility.reap(),
            None => {
                while sys::reap().is_some() {}
                None
            }
        };
        if ended.is_some() && self.pre_unmount == PreUnmount::Due {
            self.conclude(Hook::PreUnmount, Err("was not run, as the utility had ended".into()));
        }
        // After the reaping, so that a hook's verdict comes before the news of the end.
        self.tend_hooks();
        let Some(utility) = &mut self.utility else { return };
        if self.is_end_planned && !utility.is_terminating && self.pre_unmount == PreUnmount::NotDue
        {
            utility.terminate();
        }
        let has_spoken = utility.output.copy();
        if let Some(status) = ended.filter(|_| utility.is_finishing) {
            self.farewell = Some(Message::Finished(status.into_raw(), utility.last_output()));
        }
        let news = match ended {
            Some(status) => Message::Ended(status.into_raw(), utility.last_output()),
            None if utility.is_stuck() => Message::Stuck,
            None if has_spoken && utility.is_starting => Message::Output(utility.last_output()),
            None => return,
        };
        if ended.is_some() {
            (self.utility, self.unserved_since) = (None, Instant::now());
        }
        // If the pod is leaving, the end of the connection is the news.
        if ended.is_none() || !self.is_leaving {
            self.send(&news, None);
        }
    }

    fn send(&self, message: &Message, fd: Option<&OwnedFd>) {
        if let Ok(driver) = &self.driver {
            driver.send(message, fd.map(AsFd::as_fd));
        }
    }
}
