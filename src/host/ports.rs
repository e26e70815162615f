//! Who has a port or a Unix socket.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use procfs::net::{TcpNetEntry, TcpState, UnixState};
use procfs::process::{Process, all_processes};
use tokio::net::TcpSocket;

use super::processes::{self, sockets_of};
use crate::vllm::Address;

#[derive(Debug, PartialEq, Eq)]
pub enum Owner {
    Nobody,
    Ours,
    Other(String),
    /// `/proc` does not tell.
    Unknown,
}

/// vLLM binds a name as IPv4.
pub fn resolve(host: &str, port: u16) -> Option<SocketAddr> {
    (host, port).to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6)
}

/// Why a new server could not have this address to itself.
pub fn obstacle(address: &Address) -> Option<String> {
    let holder = match address {
        Address::Unix(path) if path.symlink_metadata().is_err() => return None,
        Address::Unix(path) if is_dead_socket(path) => {
            return Some(format!("{address} is left from an earlier server; remove it"));
        }
        Address::Unix(_) => listeners(address).and_then(|inodes| holder(&inodes)).map(processes::describe),
        Address::Tcp { host, port } => {
            let local = resolve(host, *port)?;
            // Without SO_REUSEADDR this also meets a vLLM that has bound the port and does not listen yet.
            let socket = if local.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
            socket.ok()?.bind(local).err().filter(|error| error.kind() == ErrorKind::AddrInUse)?;
            let sockets = tcp_sockets(local)?;
            let listening = listening_inodes(&sockets);
            if sockets.is_empty() {
                Some("a process that does not listen yet, such as another vLLM that is starting".into())
            } else if listening.is_empty() {
                // Connections that linger from an earlier server do not hinder vLLM.
                return None;
            } else {
                holder(&listening).map(processes::describe)
            }
        }
    };
    Some(format!("{address} is taken by {}", holder.unwrap_or_else(|| "another process".into())))
}

/// Whether everything that listens on the address is below the process `root`.
pub fn owner(address: &Address, root: i32) -> Owner {
    let Some(mut foreign) = listeners(address) else { return Owner::Unknown };
    if foreign.is_empty() {
        return Owner::Nobody;
    }
    let mut is_complete = processes::are_visible();
    for pid in processes::descendants(root) {
        match Process::new(pid).map(|process| sockets_of(&process)) {
            Ok(Some(own)) => foreign.retain(|inode| !own.contains(inode)),
            Ok(None) => is_complete = false,
            Err(_) => {}
        }
    }
    if foreign.is_empty() {
        return Owner::Ours;
    }
    if !is_complete {
        return Owner::Unknown;
    }
    // A child of ours that has just died also leaves a listener without an owner.
    if listeners(address).is_some_and(|now| now.is_disjoint(&foreign)) {
        return Owner::Nobody;
    }
    match holder(&foreign) {
        Some(pid) if processes::descendants(root).contains(&pid) => Owner::Nobody,
        Some(pid) => Owner::Other(processes::describe(pid)),
        None => Owner::Other("another process".into()),
    }
}

/// A socket file that no process has bound.
pub fn is_dead_socket(path: &Path) -> bool {
    let is_socket = path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket());
    is_socket
        && listeners(&Address::Unix(path.into())).is_none()
        && UnixStream::connect(path).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}

fn listeners(address: &Address) -> Option<HashSet<u64>> {
    match address {
        Address::Tcp { host, port } => Some(listening_inodes(&tcp_sockets(resolve(host, *port)?)?)),
        Address::Unix(path) => {
            let bound = procfs::net::unix().ok()?.into_iter().filter(|socket| socket.path.as_ref() == Some(path));
            let inodes: HashSet<_> =
                bound.filter(|socket| socket.state == UnixState::UNCONNECTED).map(|socket| socket.inode).collect();
            // The table splits paths at spaces, so a miss proves nothing.
            (!inodes.is_empty()).then_some(inodes)
        }
    }
}

fn listening_inodes(sockets: &[TcpNetEntry]) -> HashSet<u64> {
    sockets.iter().filter(|socket| socket.state == TcpState::Listen).map(|socket| socket.inode).collect()
}

/// The sockets whose local address overlaps `local`.
fn tcp_sockets(local: SocketAddr) -> Option<Vec<TcpNetEntry>> {
    let overlaps = |ip: IpAddr| ip.is_unspecified() || local.ip().is_unspecified() || ip.to_canonical() == local.ip();
    let all = procfs::net::tcp().ok()?.into_iter().chain(procfs::net::tcp6().unwrap_or_default());
    let mut sockets: Vec<_> = all
        .filter(|socket| socket.local_address.port() == local.port() && overlaps(socket.local_address.ip()))
        .collect();
    // Where both families listen, the other one's socket is limited to its own.
    let is_same_family = |socket: &TcpNetEntry| socket.local_address.is_ipv4() == local.is_ipv4();
    if sockets.iter().any(|socket| socket.state == TcpState::Listen && is_same_family(socket)) {
        sockets.retain(is_same_family);
    }
    Some(sockets)
}

/// The TCP addresses on which a process listens.
pub fn addresses_of(pid: i32) -> Vec<Address> {
    let own = Process::new(pid).ok().and_then(|process| sockets_of(&process)).unwrap_or_default();
    let all = [procfs::net::tcp(), procfs::net::tcp6()].into_iter().flatten().flatten();
    all.filter(|socket| socket.state == TcpState::Listen && own.contains(&socket.inode))
        .map(|socket| Address::Tcp { host: socket.local_address.ip().to_string(), port: socket.local_address.port() })
        .collect()
}

fn holder(inodes: &HashSet<u64>) -> Option<i32> {
    let holds = |process: &Process| sockets_of(process).is_some_and(|own| !own.is_disjoint(inodes));
    all_processes().ok()?.flatten().find(holds).map(|process| process.pid)
}
