//! Random bytes and ids.

/// Bytes from the system's generator.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    #[expect(clippy::expect_used, reason = "AWS-LC aborts by itself rather than return an error")]
    aws_lc_rs::rand::fill(&mut bytes).expect("the system has no source of randomness");
    bytes
}

/// `N` random letters and digits, five bits each, with none that is easily misread.
pub fn random_id<const N: usize>() -> String {
    const ALPHABET: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
    let letter = |byte: u8| ALPHABET.get(usize::from(byte % 32)).map(|b| char::from(*b));
    random::<N>().into_iter().filter_map(letter).collect()
}
