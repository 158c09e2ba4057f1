//! Named devices, and the memory that a job can have on each.

use crate::error::refuse;
use crate::{Ceiling, Error, Setting, message};

/// The memory that a card's driver, and a desktop that runs on the card, take from it.
const DRIVER_BYTES: usize = 800_000_000;

/// Each card, with the sizes that it is sold in. A size that is sold as 1 GB has 1 GiB.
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
/// The cards that have less memory than they are sold with, mostly because ECC takes a sixteenth. Each has its name,
/// its size as sold, and the MiB that `nvidia-smi` shows.
const SMALLER_THAN_SOLD: &[(&str, usize, usize)] = &[
    ("t4", 16, 15_360),
    ("l4", 24, 23_034),
    ("a10g", 24, 23_028),
    ("a40", 48, 46_068),
    ("l40s", 48, 46_068),
    ("h200", 141, 143_771),
];
/// The Pascal, Volta and Turing cards in both lists.
const BEFORE_AMPERE: [&str; 7] = ["gtx1080ti", "v100", "gtx1650", "gtx1660", "rtx2060", "rtx2080ti", "t4"];
/// The sizes of memory that Macs with Apple silicon are sold with, in GiB.
const MAC_SIZES: [usize; 13] = [8, 16, 18, 24, 32, 36, 48, 64, 96, 128, 192, 256, 512];

/// An NVIDIA card or a Mac with Apple silicon.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Device {
    /// The device's name, such as `rtx3060-12gb` or `mac-16gb`.
    pub name: String,
    /// The memory that a job can have on it.
    pub usable_bytes: usize,
    /// Whether it is an NVIDIA card, which has memory of its own.
    pub is_gpu: bool,
    /// Whether it is a card that has neither bf16 nor FlashAttention 2.
    #[serde(default)]
    pub predates_ampere: bool,
}

impl Device {
    /// Every device that has a name.
    pub fn all() -> impl Iterator<Item = Self> {
        let mut devices = Vec::new();
        for &(card, sizes) in NVIDIA {
            for &size in sizes {
                devices.push(Self::card(card, size, size << 10));
            }
        }
        for &(card, size, mebibytes) in SMALLER_THAN_SOLD {
            devices.push(Self::card(card, size, mebibytes));
        }
        devices.extend(MAC_SIZES.map(Self::mac));
        devices.into_iter()
    }

    /// Finds a device by its name, in any letter case.
    ///
    /// A card's size may be left out if it comes in only one, and a Mac may go by its chip, as in `m2-16gb`.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Option`] if no device has this name, or if it names a card that comes in several sizes.
    pub fn find(name: &str) -> Result<Self, Error> {
        let wanted = match name.rsplit_once('-') {
            Some((chip, size)) if is_apple_chip(chip) => format!("mac{}", normalized(size)),
            _ => normalized(name),
        };
        let matches: Vec<Self> = Self::all().filter(|device| device.has_name(&wanted)).collect();
        match &matches[..] {
            [device] => Ok(device.clone()),
            [] => {
                let list = Setting::named("list_devices");
                let budget = Setting::named("budget");
                refuse("device", message!("\"{name}\" is unknown. See {}, or give its memory with {}", list, budget))
            }
            several => {
                let names: Vec<_> = several.iter().map(|device| device.name.as_str()).collect();
                refuse("device", format!("\"{name}\" comes in several sizes. Choose from {}", names.join(", ")))
            }
        }
    }

    /// The device's usable memory, as a ceiling to plan under.
    pub fn ceiling(&self) -> Ceiling {
        let source = format!("the usable memory of {}", self.name);
        Ceiling { predates_ampere: self.predates_ampere, ..Ceiling::of_hardware(self.usable_bytes, source) }
    }

    fn card(card: &str, size_as_sold: usize, mebibytes: usize) -> Self {
        Self {
            name: format!("{card}-{size_as_sold}gb"),
            usable_bytes: (mebibytes << 20) - DRIVER_BYTES,
            is_gpu: true,
            predates_ampere: BEFORE_AMPERE.contains(&card),
        }
    }

    fn mac(gibibytes: usize) -> Self {
        // Metal limits the GPU's working set to two thirds of a small Mac's memory, and three quarters of a large
        // one's.
        let bytes = gibibytes << 30;
        let usable_bytes = if gibibytes <= 32 { bytes / 3 * 2 } else { bytes / 4 * 3 };
        Self { name: format!("mac-{gibibytes}gb"), usable_bytes, is_gpu: false, predates_ampere: false }
    }

    /// Whether `wanted`, which is [`normalized`], is the device's name with or without its size.
    fn has_name(&self, wanted: &str) -> bool {
        let (without_size, _) = self.name.split_once('-').expect("every name ends in a size");
        wanted == normalized(&self.name) || wanted == without_size
    }
}

/// A name in lower case and without separators, so that `RTX 3090` equals `rtx3090`.
fn normalized(name: &str) -> String {
    name.to_lowercase().replace([' ', '-', '_'], "")
}

/// Whether it is a name such as `m2` or `M3 Max`.
fn is_apple_chip(name: &str) -> bool {
    normalized(name).strip_prefix('m').is_some_and(|rest| rest.starts_with(|letter: char| letter.is_ascii_digit()))
}
