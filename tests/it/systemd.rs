//! The end of `NOTIFY_SOCKET` that systemd holds.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use testkit::Rig;

pub struct Manager(UnixDatagram);

impl Manager {
    pub fn listen(rig: &mut Rig, is_abstract: bool) -> Self {
        let path = rig.path("notify").display().to_string();
        let address =
            if is_abstract { SocketAddr::from_abstract_name(&path) } else { SocketAddr::from_pathname(&path) };
        let socket = UnixDatagram::bind_addr(&address.unwrap()).unwrap();
        socket.set_read_timeout(Some(rig.patience)).unwrap();
        rig.set("NOTIFY_SOCKET", if is_abstract { format!("@{path}") } else { path });
        Self(socket)
    }

    pub fn hear_until(&self, text: &str) -> String {
        let (mut heard, mut buffer) = (String::new(), [0; 4096]);
        while !heard.contains(text) {
            let length = self.0.recv(&mut buffer).unwrap_or_else(|_| panic!("no `{text}` in:\n{heard}"));
            heard += std::str::from_utf8(&buffer[..length]).unwrap();
        }
        heard
    }

    pub fn heard_so_far(&self) -> String {
        let (mut heard, mut buffer) = (String::new(), [0; 4096]);
        self.0.set_nonblocking(true).unwrap();
        while let Ok(length) = self.0.recv(&mut buffer) {
            heard += std::str::from_utf8(&buffer[..length]).unwrap();
        }
        self.0.set_nonblocking(false).unwrap();
        heard
    }
}
