//! What the Mounter core and a supervisor say to each other on the control socket.
//!
//! A message is one packet: a word, a space and a text, perhaps with a descriptor.
//!
//! **This is a released interface.** A supervisor outlives the mountlet that started it, so words
//! keep their meaning, and unknown ones are ignored. `build.rs` also compiles this file alone, for
//! the embedded program, so it uses nothing but `std`.

/// What the driver shows to the pod, read-only.
pub const FOLDER: &str = "/mountlet";
pub const SOCKET: &str = "control.sock";
pub const SECRETS: &str = "secrets";
pub const MOUNT_POINT: &str = "out/mnt";
pub const MAX_PACKET: usize = 8 << 10;

/// `Hold` and `Release` carry a connection's id; `Hello` and `Start`, a generation's number.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    /// Either way, with a FUSE descriptor: keep it open, so that calls wait if the utility ends.
    Hold(u32),

    /// The supervisor has handed back what it holds, and this generation is running.
    Hello(Option<u32>),
    /// The last output of a utility that is starting.
    Output(String),
    /// No process of the utility is left. Has its wait status and its last output.
    Ended(i32, String),

    Start(u32),
    /// The mount answers, so some process has its descriptor by now.
    Served,
    Release(u32),
    Kill,
    /// The volume is being unmounted, and the utility may take its time to end.
    Finish,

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
            Self::Start(generation) => format!("start {generation}"),
            Self::Served => "served".to_owned(),
            Self::Release(connection) => format!("release {connection}"),
            Self::Kill => "kill".to_owned(),
            Self::Finish => "finish".to_owned(),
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
            "ended" => {
                let (status, output) = text.split_once(' ')?;
                Self::Ended(status.parse().ok()?, output.to_owned())
            }
            "start" => Self::Start(text.parse().ok()?),
            "served" => Self::Served,
            "release" => Self::Release(text.parse().ok()?),
            "kill" => Self::Kill,
            "finish" => Self::Finish,
            "mount" => Self::Mount(text.to_owned()),
            "mounted" => Self::Mounted,
            "refused" => Self::Refused(text.to_owned()),
            _ => return None,
        })
    }
}
