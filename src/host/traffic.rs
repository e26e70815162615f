//! The bytes that TCP sockets have received. `/proc` does not count them, so this asks the kernel's `sock_diag`.

use std::collections::HashSet;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send, socket_with};

// Sizes and offsets in the kernel's `nlmsghdr`, `inet_diag_req_v2`, `inet_diag_msg` and `tcp_info`.
const HEADER_BYTES: usize = 16;
const REQUEST_BYTES: usize = HEADER_BYTES + 56;
const INODE_AT: usize = HEADER_BYTES + 68;
const ATTRIBUTES_AT: usize = HEADER_BYTES + 72;
const BYTES_RECEIVED_AT: usize = 128;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_INFO: u16 = 2;
const ESTABLISHED: u32 = 1 << 1;

/// The sum over the connections with these inodes; zero where the kernel does not tell.
pub fn received_bytes(inodes: &HashSet<u64>) -> u64 {
    let connections = [libc::AF_INET, libc::AF_INET6].into_iter().filter_map(|family| connections(family as u8));
    connections.flatten().filter(|(inode, _)| inodes.contains(inode)).map(|(_, bytes)| bytes).sum()
}

/// Each connection's inode and count of bytes.
fn connections(family: u8) -> Option<Vec<(u64, u64)>> {
    let socket =
        socket_with(AddressFamily::NETLINK, SocketType::DGRAM, SocketFlags::CLOEXEC, Some(netlink::SOCK_DIAG)).ok()?;
    send(&socket, &request(family), SendFlags::empty()).ok()?;
    let (mut found, mut buffer) = (Vec::new(), vec![0; 32 * 1024]);
    loop {
        let (length, _) = recv(&socket, &mut buffer[..], RecvFlags::DONTWAIT).ok()?;
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            // Any other kind of message ends the list.
            if u16::from_ne_bytes(field(rest, 4)?) != SOCK_DIAG_BY_FAMILY {
                return Some(found);
            }
            let length = (u32::from_ne_bytes(field(rest, 0)?) as usize).max(HEADER_BYTES);
            found.extend(connection(rest.get(..length)?));
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

fn request(family: u8) -> Vec<u8> {
    let mut request = Vec::from((REQUEST_BYTES as u32).to_ne_bytes());
    request.extend(SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    request.extend(((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16).to_ne_bytes());
    request.resize(HEADER_BYTES, 0);
    request.extend([family, libc::IPPROTO_TCP as u8, 1 << (INET_DIAG_INFO - 1), 0]);
    request.extend(ESTABLISHED.to_ne_bytes());
    request.resize(REQUEST_BYTES, 0);
    request
}

fn connection(message: &[u8]) -> Option<(u64, u64)> {
    let inode = u32::from_ne_bytes(field(message, INODE_AT)?);
    let mut attributes = message.get(ATTRIBUTES_AT..)?;
    while u16::from_ne_bytes(field(attributes, 2)?) != INET_DIAG_INFO {
        let length = usize::from(u16::from_ne_bytes(field(attributes, 0)?)).max(4);
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
    Some((inode.into(), u64::from_ne_bytes(field(attributes, 4 + BYTES_RECEIVED_AT)?)))
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn what_a_connection_has_received_is_counted() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut sender = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut receiver, _) = listener.accept().unwrap();
        sender.write_all(&[0; 5000]).unwrap();
        receiver.read_exact(&mut [0; 5000]).unwrap();
        assert_eq!(received_bytes(&[rustix::fs::fstat(&receiver).unwrap().st_ino].into()), 5000);
    }
}
