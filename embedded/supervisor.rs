//! Is PID 1 of a mounter pod: starts the utility when the driver says so, and reports its end.
//!
//! `supervise WAIT_SECONDS SECRET_KEY... -- COMMAND...`. It also holds the FUSE descriptors, so
//! that they outlive the driver, and hands them back to the next one.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::driver::{Absent, Driver};
use crate::lifeline::Lifeline;
use crate::protocol::{FOLDER, MOUNT_POINT, Message, SECRETS};
use crate::sys;
use crate::utility::Utility;

/// The wait status of a command that cannot be run, as a shell gives it.
const NOT_RUN: i32 = 127 << 8;

pub fn main(arguments: &[OsString]) -> io::Result<()> {
    let split = arguments.iter().position(|argument| argument == "--").unwrap_or_default();
    let ([seconds, secret_keys @ ..], [_, program, arguments @ ..]) = arguments.split_at(split)
    else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let seconds = seconds.to_string_lossy().parse().map_err(io::Error::other)?;
    sys::adopt_orphans()?;
    // Not a volume of its own, as some utilities refuse a place that is mounted already.
    // It may exist. If it cannot be made, the utility says so.
    let _ = fs::create_dir(Path::new(FOLDER).join(MOUNT_POINT));
    let mut supervisor = Supervisor {
        command: (program, arguments),
        secret_keys,
        wait_limit: Duration::from_secs(seconds),
        signals: sys::signals_as_file()?,
        driver: Driver::connect(),
        utility: None,
        is_relayed: false,
        is_starting: false,
        held: BTreeMap::new(),
        unserved_since: Instant::now(),
        farewell: None,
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
    Ok(())
}

struct Supervisor<'a> {
    command: (&'a OsString, &'a [OsString]),
    secret_keys: &'a [OsString],
    wait_limit: Duration,
    signals: File,
    driver: Result<Driver, Absent>,
    utility: Option<Utility>,
    is_relayed: bool,
    is_starting: bool,
    held: BTreeMap<u32, OwnedFd>,
    unserved_since: Instant,
    /// How the utility ended after the unmount, for a driver that was away.
    farewell: Option<Message>,
    is_leaving: bool,
}

impl Supervisor<'_> {
    /// Sleeps until something happens, and returns whether there is news of the driver.
    fn sleep(&mut self) -> io::Result<bool> {
        // Without a driver, nobody else would end the wait of a dead utility's callers.
        let running = self.utility.as_ref().map(|utility| utility.generation);
        let is_deserted = self.driver.is_err() && self.held.keys().any(|&it| Some(it) != running);
        let left = self.wait_limit.saturating_sub(self.unserved_since.elapsed());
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
        let ready = sys::ready(fds.chain(driver), limit)?;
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
                self.is_starting = false;
                let generation = utility.generation;
                // A privileged utility has opened the device by itself.
                if let Some(device) = utility.watch_servers()
                    && !self.held.contains_key(&generation)
                {
                    self.send(&Message::Hold(generation), Some(&device));
                    self.held.insert(generation, device);
                }
            }
            (Some(Message::Kill), Some(utility)) => utility.kill(),
            (Some(Message::Finish), Some(utility)) => utility.finish(),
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
        // A `signalfd_siginfo`, which starts with the signal's number.
        let mut record = [0; 128];
        while self.signals.read_exact(&mut record).is_ok() {
            let signal = u32::from_ne_bytes([record[0], record[1], record[2], record[3]]);
            if [sys::SIGTERM, sys::SIGINT].map(u32::from).contains(&signal) {
                self.is_leaving = true;
                self.utility.iter_mut().for_each(Utility::terminate);
            }
        }
    }

    fn start(&mut self, generation: u32) {
        self.farewell = None;
        match Utility::start(generation, self.command, self.environment(), self.is_relayed) {
            Ok(utility) => (self.utility, self.is_starting) = (Some(utility), true),
            Err(error) => {
                let reason = format!("cannot run {}: {error}", self.command.0.display());
                self.send(&Message::Ended(NOT_RUN, reason), None);
            }
        }
    }

    fn environment(&self) -> Vec<(OsString, OsString)> {
        let folder = Path::new(FOLDER).join(SECRETS);
        let secret = |key: &OsString| {
            Some((key.clone(), OsString::from_vec(fs::read(folder.join(key)).ok()?)))
        };
        let mut path = OsString::from(format!("{FOLDER}/bin:"));
        path.push(std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into()));
        self.secret_keys.iter().filter_map(secret).chain([("PATH".into(), path)]).collect()
    }

    fn tend_utility(&mut self) {
        let Some(utility) = &mut self.utility else {
            while sys::reap().is_some() {}
            return;
        };
        let ended = utility.reap();
        let has_spoken = utility.copy_output();
        if let Some(status) = ended.filter(|_| utility.is_finishing) {
            self.farewell = Some(Message::Finished(status.into_raw(), utility.last_output()));
        }
        let news = match ended {
            Some(status) => Message::Ended(status.into_raw(), utility.last_output()),
            None if has_spoken && self.is_starting => Message::Output(utility.last_output()),
            None => return,
        };
        if ended.is_some() {
            (self.utility, self.unserved_since) = (None, Instant::now());
        }
        // If the pod is leaving, the end of the connection is the news.
        if !self.is_leaving {
            self.send(&news, None);
        }
    }

    fn send(&self, message: &Message, fd: Option<&OwnedFd>) {
        if let Ok(driver) = &self.driver {
            driver.send(message, fd.map(AsFd::as_fd));
        }
    }
}
