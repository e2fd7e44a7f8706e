//! The few changes to network interfaces that mountlet makes by itself.

use std::ffi::CString;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use linux_raw_sys::ioctl::{
    SIOCADDRT, SIOCDELRT, SIOCSIFADDR, SIOCSIFFLAGS, SIOCSIFHWADDR, SIOCSIFNETMASK,
};
use rustix::net::{AddressFamily, SocketFlags, SocketType};

const SIOCBRADDBR: u32 = 0x89a0;
const SIOCBRDELBR: u32 = 0x89a1;

pub fn set_up(name: &str) -> Result<()> {
    let flags = libc::IFF_UP | libc::IFF_MULTICAST;
    let flags = if name == "lo" { libc::IFF_UP } else { flags };
    control(SIOCSIFFLAGS, name, &(flags as u16).to_ne_bytes())
        .with_context(|| format!("cannot bring up {name}"))
}

/// Makes a bridge with an address, and brings it up, which adds a route to its subnet.
pub fn add_bridge(name: &str, address: Ipv4Addr, netmask: Ipv4Addr) -> Result<()> {
    let sockaddr = |address: Ipv4Addr| {
        [&(libc::AF_INET as u16).to_ne_bytes()[..], &[0, 0], &address.octets()].concat()
    };
    let hardware_address =
        [&libc::ARPHRD_ETHER.to_ne_bytes()[..], &[2, 0], &address.octets()].concat();
    control(SIOCBRADDBR, name, &[])
        // Without an address of its own, a bridge takes a port's, and changes it as pods come and go.
        .and_then(|()| control(SIOCSIFHWADDR, name, &hardware_address))
        .and_then(|()| control(SIOCSIFADDR, name, &sockaddr(address)))
        .and_then(|()| control(SIOCSIFNETMASK, name, &sockaddr(netmask)))
        .with_context(|| format!("cannot make the bridge {name}"))?;
    set_up(name)
}

/// Removes a bridge, which need not exist.
pub fn remove_bridge(name: &str) -> Result<()> {
    match control(SIOCSIFFLAGS, name, &[]).and_then(|()| control(SIOCBRDELBR, name, &[])) {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(()),
        result => result.with_context(|| format!("cannot remove the bridge {name}")),
    }
}

/// Sends a `struct ifreq`: the interface's name, then `value`.
fn control(request: u32, name: &str, value: &[u8]) -> io::Result<()> {
    let name = CString::new(name)?;
    let mut buffer = [0u8; size_of::<libc::ifreq>()];
    let (name_field, value_field) = buffer.split_at_mut(libc::IFNAMSIZ);
    io::Write::write_all(&mut &mut name_field[..], name.as_bytes_with_nul())?;
    io::Write::write_all(&mut &mut value_field[..], value)?;
    let socket = any_socket()?;
    // SAFETY: each request used here reads at most one `ifreq`, and follows no pointer in it.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), request as _, buffer.as_mut_ptr()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn any_socket() -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(
        AddressFamily::INET,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        None,
    )?)
}

/// An IPv4 route of the main table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub interface: String,
    pub destination: Ipv4Addr,
    pub netmask: Ipv4Addr,
}

impl Route {
    /// Adds it, unless it is there.
    pub fn add(&self) -> Result<()> {
        match self.control(SIOCADDRT) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            added => added.with_context(|| format!("cannot add a route to {}", self.destination)),
        }
    }

    pub fn remove(&self) -> Result<()> {
        self.control(SIOCDELRT)
            .with_context(|| format!("cannot remove the route to {}", self.destination))
    }

    fn control(&self, request: u32) -> io::Result<()> {
        let sockaddr = |address: Ipv4Addr| {
            let mut sa_data = [0; 14];
            sa_data[2..6].copy_from_slice(&address.octets().map(|it| it as libc::c_char));
            libc::sockaddr { sa_family: libc::AF_INET as _, sa_data }
        };
        let (name, socket) = (CString::new(&*self.interface)?, any_socket()?);
        // SAFETY: it holds only numbers and a pointer, for all of which zero is a value.
        let mut entry: libc::rtentry = unsafe { std::mem::zeroed() };
        (entry.rt_dst, entry.rt_genmask) = (sockaddr(self.destination), sockaddr(self.netmask));
        (entry.rt_flags, entry.rt_dev) = (libc::RTF_UP, name.as_ptr().cast_mut());
        // SAFETY: both requests read one `rtentry` and the name in it, which outlive the call.
        let result = unsafe { libc::ioctl(socket.as_raw_fd(), request as _, &raw mut entry) };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}

pub fn routes() -> Result<Vec<Route>> {
    let table =
        std::fs::read_to_string("/proc/self/net/route").context("cannot read the routes")?;
    let address = |hex| Some(Ipv4Addr::from(u32::from_str_radix(hex, 16).ok()?.to_ne_bytes()));
    let parse = |line| {
        let fields: Vec<&str> = str::split_whitespace(line).collect();
        let (destination, netmask) = (address(*fields.get(1)?)?, address(*fields.get(7)?)?);
        Some(Route { interface: fields[0].to_owned(), destination, netmask })
    };
    Ok(table.lines().filter_map(parse).collect())
}

/// The address that this machine uses to reach others. No packet is sent to find it.
pub fn host_address() -> Ipv4Addr {
    const DOCUMENTATION_ADDRESS: (Ipv4Addr, u16) = (Ipv4Addr::new(192, 0, 2, 1), 9);
    let look_up_route = || {
        let socket = std::net::UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        socket.connect(DOCUMENTATION_ADDRESS)?;
        socket.local_addr()
    };
    match look_up_route() {
        Ok(std::net::SocketAddr::V4(address)) => *address.ip(),
        _ => Ipv4Addr::LOCALHOST,
    }
}
