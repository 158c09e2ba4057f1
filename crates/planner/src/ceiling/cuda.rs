//! Which of this machine's NVIDIA GPUs a job would run on.

use super::Ceiling;

/// The first compute capability with bf16 and FlashAttention 2.
const AMPERE: i32 = 8;

/// A GPU, or an instance of a divided one, as NVML describes it.
struct Gpu {
    uuid: String,
    name: String,
    free_bytes: usize,
    major_capability: i32,
}

/// The places in `gpus` that a value of `CUDA_VISIBLE_DEVICES` lists, in its order.
///
/// CUDA stops at the first entry that names no single GPU, and sees none at all if one is named twice.
fn listed(value: &str, gpus: &[Gpu]) -> Vec<usize> {
    let mut places = Vec::new();
    for place in value.split(',').map_while(|entry| find(entry.trim(), gpus)) {
        if places.contains(&place) {
            return Vec::new();
        }
        places.push(place);
    }
    places
}

/// An entry is the start of one UUID, or an index, after which anything may follow.
fn find(entry: &str, gpus: &[Gpu]) -> Option<usize> {
    if entry.starts_with("GPU-") || entry.starts_with("MIG-") {
        let mut matches = (0..gpus.len()).filter(|&place| gpus[place].uuid.starts_with(entry));
        let first = matches.next()?;
        return matches.next().is_none().then_some(first);
    }
    let digits = entry.trim_start_matches('+').split(|letter: char| !letter.is_ascii_digit()).next()?;
    digits.parse().ok().filter(|&index| index < gpus.len())
}

/// The least free memory among the first `count` visible GPUs, which are those that PyTorch takes.
fn least_free(gpus: &[Gpu], visible: Option<&str>, count: usize) -> Option<Ceiling> {
    let mut used = visible.map_or_else(|| (0..gpus.len()).collect(), |value| listed(value, gpus));
    used.truncate(count);
    let place = used.iter().copied().min_by_key(|&place| gpus[place].free_bytes)?;
    let source = format!("the free memory of GPU {place}, {}, by NVML", gpus[place].name);
    let predates_ampere = used.iter().any(|&place| gpus[place].major_capability < AMPERE);
    Some(Ceiling { predates_ampere, ..Ceiling::of_hardware(gpus[place].free_bytes, source) })
}

#[cfg(feature = "nvml")]
pub(super) fn ceiling(count: usize) -> Option<Ceiling> {
    let nvml = nvml_wrapper::Nvml::init().ok()?;
    let visible = std::env::var_os("CUDA_VISIBLE_DEVICES").map(|value| value.to_string_lossy().into_owned());
    let cards = (0..nvml.device_count().ok()?).map(|index| nvml.device_by_index(index));
    // Instances of a divided GPU have no index, and are found by their UUIDs alone.
    let entries = visible.iter().flat_map(|value| value.split(',')).map(str::trim);
    let instances = entries.filter(|entry| entry.starts_with("MIG-")).map(|uuid| nvml.device_by_uuid(uuid));
    // A GPU that cannot be read keeps its place, so that the later ones keep their indices.
    let describe = |device: Option<nvml_wrapper::Device<'_>>| {
        let device = device.as_ref();
        let free_bytes = device.and_then(|device| device.memory_info().ok()).map_or(0, |memory| memory.free);
        let capability = device.and_then(|device| device.cuda_compute_capability().ok());
        Gpu {
            uuid: device.and_then(|device| device.uuid().ok()).unwrap_or_default(),
            name: device.and_then(|device| device.name().ok()).unwrap_or_else(|| "which cannot be read".into()),
            free_bytes: free_bytes.try_into().unwrap_or(usize::MAX),
            major_capability: capability.map_or(AMPERE, |capability| capability.major),
        }
    };
    let gpus: Vec<_> = cards.chain(instances).map(|device| describe(device.ok())).collect();
    least_free(&gpus, visible.as_deref(), count)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine() -> Vec<Gpu> {
        let gpus = [("GPU-8a31", 24, 8), ("GPU-8a7f", 4, 7), ("GPU-c002", 80, 9), ("MIG-77e0", 10, 9)];
        let describe = |(uuid, free_bytes, major_capability): (&str, _, _)| Gpu {
            uuid: uuid.into(),
            name: "a card".into(),
            free_bytes,
            major_capability,
        };
        gpus.map(describe).into()
    }

    #[test]
    fn visible_devices_are_read_as_cuda_reads_them() {
        let cases: [(&str, &[usize]); 12] = [
            ("2,0", &[2, 0]),
            (" 1 , 2 ", &[1, 2]),
            ("GPU-c0,GPU-8a7f", &[2, 1]),
            ("MIG-77e0", &[3]),
            ("1gpu,2", &[1, 2]),
            ("", &[]),
            ("-1", &[]),
            ("NoDevFiles", &[]),
            ("0,2,-1,1", &[0, 2]),
            ("1,9,0", &[1]),
            ("GPU-8a,2", &[]),
            ("0,1,0", &[]),
        ];
        for (value, places) in cases {
            assert_eq!(listed(value, &machine()), places, "{value:?}");
        }
    }

    #[test]
    fn the_ceiling_is_that_of_the_gpus_that_the_job_would_take() {
        let ceiling = |visible, count| {
            least_free(&machine(), visible, count).map(|ceiling| (ceiling.bytes, ceiling.predates_ampere))
        };
        assert_eq!(ceiling(None, 1), Some((24, false)));
        assert_eq!(ceiling(Some("1"), 1), Some((4, true)));
        assert_eq!(ceiling(Some("2,1"), 1), Some((80, false)));
        assert_eq!(ceiling(Some("2,0,1"), 2), Some((24, false)));
        assert_eq!(ceiling(Some(""), 1), None);
    }
}
