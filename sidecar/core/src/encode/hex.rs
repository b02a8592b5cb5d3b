//! Hexadecimal digits, made in line. A history's row takes over a hundred, and a call for each sixteen
//! would cost more than they do.

use super::value::fixed;

#[inline(always)]
pub fn word(bytes: [u8; 8]) -> [u8; 16] {
    let half = |bytes: u32| {
        let spread = u64::from(bytes);
        let spread = (spread | spread << 16) & 0x0000_FFFF_0000_FFFF;
        let spread = (spread | spread << 8) & 0x00FF_00FF_00FF_00FF;
        let nibbles = (spread | spread << 4) & 0x0F0F_0F0F_0F0F_0F0F;
        let letters = nibbles.wrapping_add(0x0606_0606_0606_0606) >> 4 & 0x0101_0101_0101_0101;
        nibbles.wrapping_add(0x3030_3030_3030_3030).wrapping_add(letters.wrapping_mul(39))
    };
    let value = u64::from_be_bytes(bytes);
    (u128::from(half((value >> 32) as u32)) << 64 | u128::from(half(value as u32))).to_be_bytes()
}

#[inline(always)]
pub fn uuid(bytes: [u8; 16]) -> [u8; 36] {
    let (digits, mut text) = ([word(fixed(&bytes)), word(fixed(&bytes[8..]))], [b'-'; 36]);
    let digits = digits.as_flattened();
    text[..8].copy_from_slice(&digits[..8]);
    text[9..13].copy_from_slice(&digits[8..12]);
    text[14..18].copy_from_slice(&digits[12..16]);
    text[19..23].copy_from_slice(&digits[16..20]);
    text[24..].copy_from_slice(&digits[20..]);
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_has_its_two_digits_in_every_place() {
        for byte in 0..=255_u8 {
            let bytes = std::array::from_fn(|place| byte.wrapping_add(place as u8 * 31));
            assert_eq!(word(bytes), const_hex::encode(bytes).as_bytes());
        }
    }
}
