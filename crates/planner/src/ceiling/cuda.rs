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

/// The indices in `gpus` that a value of `CUDA_VISIBLE_DEVICES` lists, in its order.
///
/// CUDA stops at the first entry that names no single GPU, and sees none at all if one is named twice.
fn listed(value: &str, gpus: &[Gpu]) -> Vec<usize> {
    let mut indices = Vec::new();
    for entry in value.split(',') {
        let Some(index) = find(entry.trim(), gpus) else { break };
        if indices.contains(&index) {
            return Vec::new();
        }
        indices.push(index);
    }
    indices
}

/// The index of the GPU that `entry` names. An entry is the start of one UUID, or an index that any text may follow.
fn find(entry: &str, gpus: &[Gpu]) -> Option<usize> {
    if entry.starts_with("GPU-") || entry.starts_with("MIG-") {
        let matches: Vec<usize> = (0..gpus.len()).filter(|&index| gpus[index].uuid.starts_with(entry)).collect();
        return if let [only] = matches[..] { Some(only) } else { None };
    }
    let digits = entry.trim_start_matches('+').split(|letter: char| !letter.is_ascii_digit()).next()?;
    let index: usize = digits.parse().ok()?;
    if index < gpus.len() { Some(index) } else { None }
}

/// The least free memory among the first `count` visible GPUs, which are those that PyTorch takes.
fn least_free(gpus: &[Gpu], visible: Option<&str>, count: usize) -> Option<Ceiling> {
    let mut used = match visible {
        Some(value) => listed(value, gpus),
        None => (0..gpus.len()).collect(),
    };
    used.truncate(count);
    let fullest = used.iter().copied().min_by_key(|&index| gpus[index].free_bytes)?;
    let source = format!("the free memory of GPU {fullest}, {}, by NVML", gpus[fullest].name);
    let predates_ampere = used.iter().any(|&index| gpus[index].major_capability < AMPERE);
    Some(Ceiling { predates_ampere, ..Ceiling::of_hardware(gpus[fullest].free_bytes, source) })
}

/// Asks NVIDIA's driver for the ceiling of a job on `count` GPUs.
#[cfg(feature = "nvml")]
pub(super) fn ceiling(count: usize) -> Option<Ceiling> {
    let nvml = nvml_wrapper::Nvml::init().ok()?;
    let visible = std::env::var_os("CUDA_VISIBLE_DEVICES").map(|value| value.to_string_lossy().into_owned());
    let mut gpus = Vec::new();
    for index in 0..nvml.device_count().ok()? {
        gpus.push(describe(nvml.device_by_index(index).ok()));
    }
    // The instances of a divided GPU have no index, and are found by their UUIDs alone.
    for entry in visible.as_deref().unwrap_or_default().split(',').map(str::trim) {
        if entry.starts_with("MIG-") {
            gpus.push(describe(nvml.device_by_uuid(entry).ok()));
        }
    }
    least_free(&gpus, visible.as_deref(), count)
}

/// Reads what it can of a GPU. One that cannot be read at all is still listed, so that the later ones keep their
/// indices.
#[cfg(feature = "nvml")]
fn describe(device: Option<nvml_wrapper::Device<'_>>) -> Gpu {
    let mut gpu =
        Gpu { uuid: String::new(), name: "which cannot be read".into(), free_bytes: 0, major_capability: AMPERE };
    let Some(device) = device else { return gpu };
    if let Ok(uuid) = device.uuid() {
        gpu.uuid = uuid;
    }
    if let Ok(name) = device.name() {
        gpu.name = name;
    }
    if let Ok(memory) = device.memory_info() {
        gpu.free_bytes = memory.free.try_into().unwrap_or(usize::MAX);
    }
    if let Ok(capability) = device.cuda_compute_capability() {
        gpu.major_capability = capability.major;
    }
    gpu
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
        for (value, indices) in cases {
            assert_eq!(listed(value, &machine()), indices, "{value:?}");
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
