//! Choosing the entry of a port's partition table that all its QPs use.

use crate::ibv::{Adapter, checked};
use crate::settings::PKEY;
use crate::sys::{ibv_port_attr, ibv_query_pkey};

/// The bit of a P_Key that makes its port a full member. A limited member reaches only full ones.
pub const FULL_MEMBER: u16 = 1 << 15;

#[derive(Clone, Copy)]
pub struct Partition {
    pub index: u16,
    /// 0 if it is not known.
    pub key: u16,
}

impl Partition {
    /// The first entry for the `wanted` partition, or for any, with full membership if the port has that.
    pub fn choose(
        adapter: &Adapter,
        port: u8,
        attributes: &ibv_port_attr,
        wanted: Option<u16>,
    ) -> Result<Self, String> {
        let entry = |index: u16| {
            let mut key = 0;
            // SAFETY: the context is open, and the call writes one key.
            checked(unsafe { ibv_query_pkey(adapter.context.raw(), port, index.into(), &mut key) }).ok()?;
            Some(Self { index, key: u16::from_be(key) }).filter(|entry| entry.key & !FULL_MEMBER != 0)
        };
        let table = (0..attributes.pkey_tbl_len).filter_map(entry);
        let mut fitting = table.clone().filter(|entry| wanted.is_none_or(|key| (key ^ entry.key) & !FULL_MEMBER == 0));
        match (fitting.clone().find(|entry| entry.key & FULL_MEMBER != 0).or_else(|| fitting.next()), wanted) {
            (Some(entry), _) => Ok(entry),
            // libibverbs reads the table from /sys, which a container may lack.
            (None, None) => Ok(Self { index: 0, key: 0 }),
            (None, Some(key)) => {
                let keys: Vec<_> = table.map(|entry| format!("{:#06x}", entry.key)).collect();
                Err(format!(
                    "{} is {key:#06x}, and the port's partition keys in /sys are [{}]",
                    PKEY.name,
                    keys.join(", ")
                ))
            }
        }
    }
}

impl std::fmt::Display for Partition {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.key {
            0 => f.write_str("the first of a table that cannot be read"),
            key => write!(f, "{key:#06x}"),
        }
    }
}
