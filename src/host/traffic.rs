//! The bytes that TCP sockets have received. `/proc` does not count them, so this asks the kernel's `sock_diag`.

use std::collections::HashSet;

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::inet::nlas::Nla;
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send, socket_with};

/// The sum over the connections with these inodes; zero where the kernel does not tell.
pub fn received_bytes(inodes: &HashSet<u64>) -> u64 {
    let connections = [AF_INET, AF_INET6].into_iter().filter_map(connections).flatten();
    let ours = connections.filter(|connection| inodes.contains(&connection.header.inode.into()));
    let bytes = |attribute| if let Nla::TcpInfo(info) = attribute { info.bytes_received } else { 0 };
    ours.flat_map(|connection| connection.nlas).map(bytes).sum()
}

fn connections(family: u8) -> Option<Vec<InetResponse>> {
    let socket =
        socket_with(AddressFamily::NETLINK, SocketType::DGRAM, SocketFlags::CLOEXEC, Some(netlink::SOCK_DIAG)).ok()?;
    send(&socket, &request(family), SendFlags::empty()).ok()?;
    let (mut found, mut buffer) = (Vec::new(), vec![0; 32 * 1024]);
    loop {
        let (length, _) = recv(&socket, &mut buffer[..], RecvFlags::DONTWAIT).ok()?;
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            let message = NetlinkMessage::deserialize(rest).ok()?;
            rest = rest.get(message.header.length as usize..)?;
            match message.payload {
                NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(connection)) => found.push(*connection),
                _ => return Some(found),
            }
        }
    }
}

fn request(family: u8) -> Vec<u8> {
    let mut message = NetlinkMessage::from(SockDiagMessage::InetRequest(InetRequest {
        family,
        protocol: IPPROTO_TCP,
        extensions: ExtensionFlags::INFO,
        states: StateFlags::ESTABLISHED,
        socket_id: SocketId::new_v4(),
    }));
    message.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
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
