//! Finding the RDMA ports of this host, and the addresses of each.

use std::ffi::{CStr, OsStr};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use crate::sys::*;
use if_addrs::{IfAddr, Interface};
use weftline_core::{Error, ErrorKind, Result};

use crate::ibv::{Adapter, Owned, blank, checked, fork};
use crate::port_address::{Kind, Location, Origin};

/// A port offers no more addresses than this.
const MAX_ORIGINS: usize = 4;
const LINK_LAYER_ETHERNET: u8 = 2;
const GLOBAL_HEADER_REQUIRED: u8 = 1;

/// The devices that libibverbs has a driver for.
pub struct DeviceList(*mut *mut ibv_device, usize);

/// One of them.
#[derive(Clone, Copy)]
pub struct Listed<'a>(pub &'a ibv_device);

impl DeviceList {
    pub fn new(_: fork::Settled) -> Result<Self> {
        let mut count = 0;
        // SAFETY: it takes only a place for the count.
        let list = unsafe { ibv_get_device_list(&mut count) };
        if list.is_null() {
            let cause = io::Error::last_os_error();
            return Err(match cause.raw_os_error() {
                Some(libc::ENOSYS) => Error::new(ErrorKind::Unavailable, "the kernel has no RDMA support loaded"),
                _ => Error::system("list the RDMA devices", cause),
            });
        }
        Ok(Self(list, count as usize))
    }

    pub fn iter(&self) -> impl Iterator<Item = Listed<'_>> {
        // SAFETY: the list has this many devices, which live as long as it does.
        (0..self.1).map(|at| Listed(unsafe { &**self.0.add(at) }))
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: an open context keeps its own hold on its device.
        unsafe { ibv_free_device_list(self.0) };
    }
}

impl Listed<'_> {
    pub fn raw(self) -> *mut ibv_device {
        std::ptr::from_ref(self.0).cast_mut()
    }

    pub fn name(self) -> String {
        // SAFETY: the library ends the name with a zero.
        unsafe { CStr::from_ptr(self.0.name.as_ptr()) }.to_string_lossy().into_owned()
    }

    /// Opens it, or takes over `context` if that is not null.
    pub fn open(self, context: *mut ibv_context) -> Result<Arc<Adapter>> {
        let name = self.name();
        if self.0.transport_type != ibv_transport_type::IBV_TRANSPORT_IB {
            return Err(Error::new(ErrorKind::Unavailable, "it is neither InfiniBand nor RoCE"));
        }
        // SAFETY: the device is in a live list, and the library ends its texts with a zero.
        unsafe {
            let context = if context.is_null() { ibv_open_device(self.raw()) } else { context };
            let context = Owned::new(context, ibv_close_device).map_err(|cause| {
                // libibverbs goes on to look elsewhere, and reports that it found nothing there.
                let node = format!("/dev/infiniband/{}", CStr::from_ptr(self.0.dev_name.as_ptr()).to_string_lossy());
                let cause = std::fs::File::options().read(true).write(true).open(&node).err().unwrap_or(cause);
                Error::system(format_args!("open {node}"), cause)
            })?;
            let folder = OsStr::from_bytes(CStr::from_ptr(self.0.ibdev_path.as_ptr()).to_bytes());
            Adapter::new(name, folder.into(), context)
        }
    }
}

pub fn state_text(port: &ibv_port_attr) -> String {
    // SAFETY: it returns a static string for any value.
    unsafe { CStr::from_ptr(ibv_port_state_str(port.state)) }.to_string_lossy().into_owned()
}

/// The port's nominal speed in bytes a second, or 0.
pub fn bandwidth(port: &ibv_port_attr) -> u64 {
    let lanes = [(1, 1), (2, 4), (4, 8), (8, 12), (16, 2)];
    let megabits =
        [(1, 2000), (2, 4000), (4, 8000), (8, 10_000), (16, 13_636), (32, 25_000), (64, 50_000), (128, 100_000)];
    let find = |table: &[(u8, u64)], code| table.iter().find(|entry| entry.0 == code).map_or(0, |entry| entry.1);
    find(&lanes, port.active_width) * find(&megabits, port.active_speed) * 125_000
}

/// The addresses under which a port is offered, best first; with `chosen`, that entry of its table alone.
pub fn origins(adapter: &Adapter, number: u8, port: &ibv_port_attr, chosen: Option<u8>) -> Result<Vec<Origin>, String> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let ethernet = port.link_layer == LINK_LAYER_ETHERNET;
    let origin = |index: u8| {
        let (kind, gid, interface) = gid_entry(adapter, number, index)?;
        let prefix = interfaces.iter().find(|known| known.ip() == gid.to_canonical()).map(|known| match &known.addr {
            IfAddr::V4(address) => 96 + u32::from(address.prefixlen),
            IfAddr::V6(address) => address.prefixlen.into(),
        });
        let location = Location { kind, lid: if ethernet { 0 } else { port.lid }, gid };
        Some(Origin { location, index, prefix: prefix.unwrap_or(64), interface })
    };
    if !ethernet && chosen.is_none() && port.flags & GLOBAL_HEADER_REQUIRED == 0 {
        let gid = beacon_address(&adapter.folder, &interfaces).to_ipv6_mapped();
        let location = Location { kind: Kind::Lid, lid: port.lid, gid };
        // The GID is for peers whose ports need a global header.
        return Ok([Origin { location, index: 0, prefix: 0, interface: 0 }].into_iter().chain(origin(0)).collect());
    }
    if let Some(index) = chosen.or((!ethernet).then_some(0)) {
        return origin(index).map(|origin| vec![origin]).ok_or(format!("entry {index} of its GID table is empty"));
    }
    let mut origins: Vec<Origin> = (0..=255).take(port.gid_tbl_len as usize).filter_map(origin).collect();
    origins.sort_by_key(|Origin { location, .. }| {
        (location.kind == Kind::RoceV1, location.gid.is_unicast_link_local(), location.kind)
    });
    origins.truncate(MAX_ORIGINS);
    if origins.is_empty() { Err("its GID table is empty; give its interface an address".into()) } else { Ok(origins) }
}

/// Whether this entry of the port's GID table is what the location needs.
pub fn holds(adapter: &Adapter, port: u8, index: u8, location: &Location) -> bool {
    location.kind == Kind::Lid
        || gid_entry(adapter, port, index).is_some_and(|(kind, gid, _)| (kind, gid) == (location.kind, location.gid))
}

/// An entry of the GID table, with the index of its network interface.
fn gid_entry(adapter: &Adapter, port: u8, index: u8) -> Option<(Kind, Ipv6Addr, u32)> {
    // SAFETY: the context is open, and the structure's size goes with it. Both views of a GID are plain bytes.
    let (kind, gid, interface) = unsafe {
        let mut entry: ibv_gid_entry = blank();
        let code =
            _ibv_query_gid_ex(adapter.context.raw(), port.into(), index.into(), &mut entry, 0, size_of_val(&entry));
        checked(code).ok().map(|()| (entry.gid_type, Ipv6Addr::from(entry.gid.raw), entry.ndev_ifindex))?
    };
    let kind = match kind {
        IBV_GID_TYPE_IB => Kind::Gid,
        IBV_GID_TYPE_ROCE_V2 if gid.to_ipv4_mapped().is_some() => Kind::RoceV2Ipv4,
        IBV_GID_TYPE_ROCE_V2 => Kind::RoceV2Ipv6,
        _ => Kind::RoceV1,
    };
    (!gid.is_unspecified()).then_some((kind, gid, interface))
}

/// Where the beacon of an InfiniBand port listens: on the adapter's own IP interface, or else where the host's default
/// route starts, or else on any interface that has hardware. It is zeros if the host has no such IPv4 address.
fn beacon_address(adapter: &Path, interfaces: &[Interface]) -> Ipv4Addr {
    /// It is reserved for documentation, so only a default route leads there. Connecting a UDP socket sends nothing.
    const ANYWHERE: (Ipv4Addr, u16) = (Ipv4Addr::new(198, 51, 100, 1), 9);
    let ipv4 = |ip| if let IpAddr::V4(ip) = ip { Some(ip) } else { None };
    let find = |fits: &dyn Fn(&str) -> bool| {
        interfaces.iter().filter(|interface| fits(&interface.name)).find_map(|interface| ipv4(interface.ip()))
    };
    let by_default_route = || {
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).ok()?;
        ipv4(socket.connect(ANYWHERE).and_then(|()| socket.local_addr()).ok()?.ip())
    };
    find(&|name| adapter.join("device/net").join(name).exists())
        .or_else(by_default_route)
        .or_else(|| find(&|name| Path::new("/sys/class/net").join(name).join("device").exists()))
        .unwrap_or(Ipv4Addr::UNSPECIFIED)
}
