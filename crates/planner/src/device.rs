//! Named devices, and the memory that a job can have on each.

use crate::error::refuse;
use crate::{Ceiling, Error};

/// What a card's driver and a desktop on it take.
const DRIVER_BYTES: usize = 800_000_000;

/// Each card's sizes as it is sold, in GB.
const NVIDIA: &[(&str, &[usize])] = &[
    ("gtx1650", &[4]),
    ("gtx1660", &[6]),
    ("gtx1080ti", &[11]),
    ("rtx2060", &[6, 12]),
    ("rtx2080ti", &[11]),
    ("rtx3050", &[4, 6, 8]),
    ("rtx3060", &[6, 8, 12]),
    ("rtx3060ti", &[8]),
    ("rtx3070", &[8]),
    ("rtx3080", &[10, 12]),
    ("rtx3090", &[24]),
    ("rtx4050", &[6]),
    ("rtx4060", &[8]),
    ("rtx4060ti", &[8, 16]),
    ("rtx4070", &[8, 12]),
    ("rtx4080", &[12, 16]),
    ("rtx4090", &[16, 24]),
    ("rtx5060", &[8]),
    ("rtx5060ti", &[8, 16]),
    ("rtx5070", &[12]),
    ("rtx5080", &[16]),
    ("rtx5090", &[32]),
    ("a6000", &[48]),
    ("v100", &[16, 32]),
    ("a100", &[40, 80]),
    ("h100", &[80]),
];
/// Cards that have less than that in GiB, by the MiB that `nvidia-smi` shows. Most spend a sixteenth on ECC.
const SMALLER_THAN_SOLD: &[(&str, usize, usize)] = &[
    ("t4", 16, 15_360),
    ("l4", 24, 23_034),
    ("a10g", 24, 23_028),
    ("a40", 48, 46_068),
    ("l40s", 48, 46_068),
    ("h200", 141, 143_771),
];
/// The Pascal, Volta and Turing cards among those.
const BEFORE_AMPERE: [&str; 7] = ["gtx1080ti", "v100", "gtx1650", "gtx1660", "rtx2060", "rtx2080ti", "t4"];
const MACS: [usize; 13] = [8, 16, 18, 24, 32, 36, 48, 64, 96, 128, 192, 256, 512];

/// An NVIDIA card or a Mac with Apple silicon.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Device {
    /// Such as `rtx3060-12gb` or `mac-16gb`.
    pub name: String,
    /// What a job can have.
    pub usable_bytes: usize,
    /// Whether it is a card, which only PyTorch runs on.
    pub is_gpu: bool,
    /// Whether it is a card that has neither bf16 nor FlashAttention 2.
    #[serde(default)]
    pub predates_ampere: bool,
}

impl Device {
    /// Every named device.
    pub fn all() -> impl Iterator<Item = Self> {
        let as_sold = NVIDIA.iter().flat_map(|&(card, sizes)| sizes.iter().map(move |&size| (card, size, size << 10)));
        let cards = as_sold.chain(SMALLER_THAN_SOLD.iter().copied()).map(|(card, size, mebibytes)| Self {
            name: format!("{card}-{size}gb"),
            usable_bytes: (mebibytes << 20) - DRIVER_BYTES,
            is_gpu: true,
            predates_ampere: BEFORE_AMPERE.contains(&card),
        });
        // Metal's working-set limit.
        let usable = |size: usize| if size <= 32 { (size << 30) / 3 * 2 } else { (size << 30) / 4 * 3 };
        cards.chain(MACS.map(|size| Self {
            name: format!("mac-{size}gb"),
            usable_bytes: usable(size),
            is_gpu: false,
            predates_ampere: false,
        }))
    }

    /// The device of this name, in any letter case. A card's size may be left out if it comes in only one, and a Mac
    /// may go by its chip, as in `m2-16gb`.
    pub fn find(name: &str) -> Result<Self, Error> {
        let plain = |name: &str| name.to_lowercase().replace([' ', '-', '_'], "");
        let is_chip = |chip: &str| {
            plain(chip).strip_prefix('m').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
        };
        let wanted = match name.rsplit_once('-') {
            Some((chip, size)) if is_chip(chip) => format!("mac{}", plain(size)),
            _ => plain(name),
        };
        let has_name =
            |device: &Self| [&*device.name, device.name.split('-').next().unwrap_or("")].map(plain).contains(&wanted);
        match &Self::all().filter(has_name).collect::<Vec<_>>()[..] {
            [device] => Ok(device.clone()),
            [] => {
                refuse("device", format!("\"{name}\" is unknown. See --list-devices, or give its memory with --budget"))
            }
            several => {
                let names: Vec<_> = several.iter().map(|device| &*device.name).collect();
                refuse("device", format!("\"{name}\" comes in several sizes. Choose from {}", names.join(", ")))
            }
        }
    }

    /// Its usable memory.
    pub fn ceiling(&self) -> Ceiling {
        let source = format!("the usable memory of {}", self.name);
        Ceiling { predates_ampere: self.predates_ampere, ..Ceiling::of_hardware(self.usable_bytes, source) }
    }
}
