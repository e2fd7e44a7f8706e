//! What the Mounter core says with a supervisor on the control socket, and with a relay.
//!
//! A message is one packet: a word, a space and a text, perhaps with a descriptor.
//!
//! **This is a released interface.** Both outlive the mountlet that started them, so words
//! keep their meaning, and unknown ones are ignored. `build.rs` also compiles this file alone, for
//! the embedded program, so it uses nothing but `std`.

/// What the driver shows to the pod, read-only.
pub const FOLDER: &str = "/mountlet";
/// A supervisor outside any pod finds a regular file here, which names another folder in the place
/// of [`FOLDER`]. The shim could not learn that from the environment, which some utilities clear.
pub const DEVICE: &str = "/dev/fuse";
pub const SOCKET: &str = "control.sock";
pub const SECRETS: &str = "secrets";
pub const TOKEN: &str = "token";
pub const MOUNT_POINT: &str = "out/mnt";
/// The names under which utilities look for what mounts for them, and find the shim.
pub const FUSERMOUNTS: [&str; 3] = ["fusermount", "fusermount3", "mergerfs-fusermount"];
pub const MAX_PACKET: usize = 8 << 10;
/// Where processes go that must not end with the driver's container. Under cgroup v2, the top of a
/// node that is a container can hold none.
pub const NODE_CGROUP: &str = "mountlet-relays";
/// Stands for the middle of a line of output that was too long.
pub const OMISSION: &str = " [...] ";

/// A command of the Mounter's that the supervisor runs beside the utility.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hook {
    ReadinessProbe,
    PreUnmount,
    /// The `preUnmount`, for a consumer that leaves while others go on.
    Departure,
}

impl Hook {
    pub fn name(self) -> &'static str {
        match self {
            Self::ReadinessProbe => "readinessProbe",
            Self::PreUnmount => "preUnmount",
            Self::Departure => "departure",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::ReadinessProbe, Self::PreUnmount, Self::Departure]
            .into_iter()
            .find(|hook| hook.name() == name)
    }
}

/// `Hold` and `Release` carry a connection's id. The other unnamed numbers are a generation's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    /// Either way, with a FUSE descriptor: keep it open, so that calls wait if the utility ends.
    /// A relay serves the one that it is given.
    Hold(u32),

    /// The sender has handed back what it holds. This generation runs, or for a relay, serves.
    Hello(Option<u32>),
    /// The last output of a utility that is starting.
    Output(String),
    /// No process of the utility is left. Has its wait status and its last output.
    Ended(i32, String),
    /// Before a hello: the `Ended` of a utility that had been told to finish, once more.
    Finished(i32, String),
    /// The utility has been killed, and some of its processes do not end.
    Stuck,
    /// After `Served`: the process that was started still runs, and another one serves.
    Forked,
    /// A hook has succeeded, or how it has failed.
    Ran(Hook, Result<(), String>),

    Start(u32),
    /// The mount answers, so some process has its descriptor by now.
    Served,
    Release(u32),
    /// A supervisor kills its utility. A relay reports what it has not stored, and ends.
    Kill,
    /// The utility is to be drained and to end, as another is to take its place in this pod.
    Terminate,
    /// The volume is being unmounted, and the utility may take its time to end. A relay takes no
    /// more calls, and has everything stored.
    Finish,
    /// Calls are held up. The utility may have died in a call on its own mount, which gives no sign.
    Check,
    Run(Hook),
    /// The next utility will get a socket to a relay in the place of the FUSE descriptor.
    Relayed,
    /// Comes with one end of a socket pair, which the supervisor closes when the utility has ended.
    /// Has the inode number of the utility's socket.
    Lifeline(u64),

    /// To a relay, three times: with its end of a utility's socket, the utility's end, and its end
    /// of the lifeline.
    Link(u32),
    /// After the links, with the FUSE descriptor of the mount that this utility sees.
    OwnMount,
    /// Before the links: the utility is to get no call of an application until `GoOn`.
    HoldBack,
    GoOn,
    /// From a relay: the utility has taken over, and calls go on.
    Ready(u32),
    /// The utility cannot serve this connection, for this reason.
    Unfit(u32, String),
    /// The utility does not work, for this reason.
    Failed(u32, String),
    /// Something that an application had is lost. The text names it.
    Lost(String),
    /// No utility has come in time, so calls fail until there is one.
    Overdue,
    /// The utility has stored everything, and has been told to end.
    Drained,
    /// The kernel has ended the connection, so no other utility can serve it.
    Aborted,

    /// The `fusermount` shim asks for a mount with these options.
    Mount(String),
    /// Comes with the FUSE descriptor.
    Mounted,
    Refused(String),
}

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        let text = match self {
            Self::Hold(connection) => format!("hold {connection}"),
            Self::Hello(Some(generation)) => format!("hello {generation}"),
            Self::Hello(None) => "hello idle".to_owned(),
            Self::Output(output) => format!("output {output}"),
            Self::Ended(status, output) => format!("ended {status} {output}"),
            Self::Finished(status, output) => format!("finished {status} {output}"),
            Self::Forked => "forked".to_owned(),
            Self::Stuck => "stuck".to_owned(),
            Self::Ran(hook, Ok(())) => format!("ran {}", hook.name()),
            Self::Ran(hook, Err(how)) => format!("ran {} {how}", hook.name()),
            Self::Check => "check".to_owned(),
            Self::Run(hook) => format!("run {}", hook.name()),
            Self::OwnMount => "own-mount".to_owned(),
            Self::HoldBack => "hold-back".to_owned(),
            Self::GoOn => "go-on".to_owned(),
            Self::Start(generation) => format!("start {generation}"),
            Self::Served => "served".to_owned(),
            Self::Release(connection) => format!("release {connection}"),
            Self::Kill => "kill".to_owned(),
            Self::Terminate => "terminate".to_owned(),
            Self::Finish => "finish".to_owned(),
            Self::Relayed => "relayed".to_owned(),
            Self::Lifeline(socket) => format!("lifeline {socket}"),
            Self::Link(generation) => format!("link {generation}"),
            Self::Ready(generation) => format!("ready {generation}"),
            Self::Unfit(generation, reason) => format!("unfit {generation} {reason}"),
            Self::Failed(generation, reason) => format!("failed {generation} {reason}"),
            Self::Lost(what) => format!("lost {what}"),
            Self::Overdue => "overdue".to_owned(),
            Self::Drained => "drained".to_owned(),
            Self::Aborted => "aborted".to_owned(),
            Self::Mount(options) => format!("mount {options}"),
            Self::Mounted => "mounted".to_owned(),
            Self::Refused(reason) => format!("refused {reason}"),
        };
        text.into_bytes()
    }

    pub fn decode(packet: &[u8]) -> Option<Self> {
        let packet = String::from_utf8_lossy(packet);
        let (word, text) = packet.split_once(' ').unwrap_or((&packet, ""));
        Some(match word {
            "hold" => Self::Hold(text.parse().ok()?),
            "hello" => Self::Hello(text.parse().ok()),
            "output" => Self::Output(text.to_owned()),
            "ended" => numbered(text, Self::Ended)?,
            "finished" => numbered(text, Self::Finished)?,
            "forked" => Self::Forked,
            "stuck" => Self::Stuck,
            "ran" => match text.split_once(' ') {
                Some((hook, how)) => Self::Ran(Hook::named(hook)?, Err(how.to_owned())),
                None => Self::Ran(Hook::named(text)?, Ok(())),
            },
            "check" => Self::Check,
            "run" => Self::Run(Hook::named(text)?),
            "own-mount" => Self::OwnMount,
            "hold-back" => Self::HoldBack,
            "go-on" => Self::GoOn,
            "start" => Self::Start(text.parse().ok()?),
            "served" => Self::Served,
            "release" => Self::Release(text.parse().ok()?),
            "kill" => Self::Kill,
            "terminate" => Self::Terminate,
            "finish" => Self::Finish,
            "relayed" => Self::Relayed,
            "lifeline" => Self::Lifeline(text.parse().ok()?),
            "link" => Self::Link(text.parse().ok()?),
            "ready" => Self::Ready(text.parse().ok()?),
            "unfit" => numbered(text, Self::Unfit)?,
            "failed" => numbered(text, Self::Failed)?,
            "lost" => Self::Lost(text.to_owned()),
            "overdue" => Self::Overdue,
            "drained" => Self::Drained,
            "aborted" => Self::Aborted,
            "mount" => Self::Mount(text.to_owned()),
            "mounted" => Self::Mounted,
            "refused" => Self::Refused(text.to_owned()),
            _ => return None,
        })
    }
}

/// Makes a message of a text that starts with a number.
fn numbered<N: std::str::FromStr>(text: &str, make: fn(N, String) -> Message) -> Option<Message> {
    let (number, rest) = text.split_once(' ')?;
    Some(make(number.parse().ok()?, rest.to_owned()))
}
