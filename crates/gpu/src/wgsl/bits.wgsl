// Rounding to 16 bits, and random numbers. Both are done in integers, so every GPU gives the bits that the CPU does.

// The nearest bf16, with ties to even.
fn to_bf16(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    // The carry could turn a NaN into a number.
    if (bits & 0x7FFFFFFFu) > 0x7F800000u {
        return 0x7FC0u;
    }
    return (bits + 0x7FFFu + ((bits >> 16u) & 1u)) >> 16u;
}

// The nearest f16, with ties to even, of a value that is not too large for one. `pack2x16float` may round either way.
fn to_f16(value: f32) -> u32 {
    let sign_bit = (bitcast<u32>(value) >> 16u) & 0x8000u;
    let magnitude = bitcast<u32>(value) & 0x7FFFFFFFu;
    // Below 2^-14, an f16 counts units of 2^-24.
    if magnitude < 0x38800000u {
        return sign_bit | u32(round(abs(value) * 16777216.0));
    }
    let rebiased = magnitude - 0x38000000u;
    return sign_bit | ((rebiased + 0xFFFu + ((rebiased >> 13u) & 1u)) >> 13u);
}

// Sixteen uniform bits for a position of a stream, as `Random::lanes` draws them.
fn draw(key: vec2u, position: u32) -> u32 {
    var x = (position + key.x) * 0x9E3779B1u;
    x = (x ^ (x >> 16u) ^ key.y) * 0x7FEB352Du;
    x = (x ^ (x >> 15u)) * 0x846CA68Bu;
    return (x ^ (x >> 16u)) >> 16u;
}

// Turns sixteen bits into a fraction strictly between 0 and 1.
fn fraction(bits: u32) -> f32 {
    return (f32(bits) + 0.5) * (1.0 / 65536.0);
}
