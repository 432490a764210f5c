//! Test bytes that depend on the message and the offset, so that a misplaced or stale byte shows.

use anyhow::{Context, Result, bail};

fn word(seed: u64, index: usize) -> [u8; 8] {
    let mixed = (seed.wrapping_mul(0xD1B5_4A32_D192_ED03) ^ index as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (mixed ^ mixed >> 32).to_le_bytes()
}

/// A buffer whose pages are really there.
pub fn buffer(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).with_context(|| format!("cannot allocate a buffer of {len} bytes"))?;
    bytes.resize(len, 0xA5);
    Ok(bytes)
}

pub fn fill(bytes: &mut [u8], seed: u64) {
    let (words, tail) = bytes.as_chunks_mut::<8>();
    words.iter_mut().enumerate().for_each(|(index, bytes)| *bytes = word(seed, index));
    tail.copy_from_slice(&word(seed, words.len())[..tail.len()]);
}

pub fn verify(bytes: &[u8], len: usize, seed: u64) -> Result<()> {
    if bytes.len() != len {
        bail!("{} bytes arrived where {len} were sent", bytes.len());
    }
    let (words, _) = bytes.as_chunks::<8>();
    let right = words.iter().enumerate().take_while(|(index, bytes)| **bytes == word(seed, *index)).count();
    match (right * 8..len).find(|&at| bytes[at] != word(seed, at / 8)[at % 8]) {
        Some(at) => bail!("byte {at} of {len} is {:#04x} and should be {:#04x}", bytes[at], word(seed, at / 8)[at % 8]),
        None => Ok(()),
    }
}

/// Reads one byte of each cache line of a buffer that was filled with `mark`.
pub fn skim(bytes: &[u8], mark: u8) -> Result<()> {
    let wrong = bytes.chunks(64).fold(0, |wrong, line| wrong | line[0] ^ mark);
    if wrong == 0 {
        Ok(())
    } else {
        bail!("a message of {} bytes arrived with other bytes than were sent", bytes.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_wrong_byte_and_a_stale_message_are_caught() {
        let mut bytes = buffer(21).unwrap();
        fill(&mut bytes, 5);
        verify(&bytes, 21, 5).unwrap();
        assert!(verify(&bytes, 21, 6).is_err() && verify(&bytes[..20], 21, 5).is_err());
        for at in 0..21 {
            bytes[at] ^= 1;
            assert!(verify(&bytes, 21, 5).unwrap_err().to_string().starts_with(&format!("byte {at} of 21")));
            bytes[at] ^= 1;
        }
    }

    #[test]
    fn skimming_reads_the_last_line_too() {
        let mut bytes = [3; 129];
        skim(&bytes, 3).unwrap();
        bytes[128] = 2;
        assert!(skim(&bytes, 3).is_err());
    }
}
