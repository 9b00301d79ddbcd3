//! The tree against another implementation, and bundles against nothing but a public key.

use base64::prelude::{BASE64_STANDARD, Engine};
use ct_merkle::mem_backed_tree::MemoryBackedTree;
use ct_merkle::{InclusionProof, RootHash};
use serde_json::Value;
use sha2::{Digest, Sha256};
use tollhouse::audit::tree::{Prover, Subtree, Tree, root_from};

use super::{assert_has, id, permitting, post, show};
use crate::harness::{Ran, Upstream, run, tools};

#[test]
fn the_published_root_of_eight_leaves_is_reached() {
    let leaves = ",00,10,2021,3031,40414243,5051525354555657,606162636465666768696a6b6c6d6e6f";
    let mut tree = Tree::default();
    for (index, leaf) in (0..).zip(leaves.split(',')) {
        tree.push(Subtree::leaf(index, &hex::decode(leaf).unwrap()));
    }
    let published = "5dc9da79a70659a9ad559cb701ded9a2ab9d823aad2f4960cfe370eff4604328";
    assert_eq!(hex::encode(tree.root()), published);
}

#[test]
fn every_root_and_proof_agrees_with_ct_merkle() {
    let (mut ours, mut theirs) = (Prover::default(), MemoryBackedTree::<Sha256, Vec<u8>>::new());
    let leaf = |index: u64| Subtree::leaf(index, &index.to_be_bytes());
    for size in 1..=130 {
        ours.push_wanted(leaf(size - 1));
        theirs.push((size - 1).to_be_bytes().into());
        let root = ours.tree().root();
        assert_eq!(root[..], theirs.root().as_bytes()[..]);
        for index in 0..size {
            let mut proof = ours.proof(index).unwrap();
            assert_eq!(proof.concat(), theirs.prove_inclusion(index as usize).as_bytes());
            assert_eq!(root_from(&leaf(index), size, &proof), Some(root));
            let level = index as usize % proof.len().max(1);
            if let Some(hash) = proof.get_mut(level) {
                hash[size as usize % 32] ^= 1;
                assert_ne!(root_from(&leaf(index), size, &proof), Some(root));
            }
        }
    }
}

/// Verifies a bundle in an empty folder, with no config and no state.
pub async fn verify_elsewhere(bundle: &str, key: &str) -> Ran {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("bundle"), bundle).unwrap();
    let mut verify = tools::clean(env!("CARGO_BIN_EXE_tollhouse"));
    run(verify.current_dir(&folder).args(["audit", "verify", "bundle", "--key", key.trim()])).await
}

/// Follows docs/audit-format.md with other libraries, and counts the records.
fn verify_independently(bundle: &str, key: &str) -> usize {
    let base64 = |text: &str| BASE64_STANDARD.decode(text).unwrap();
    let key = base64(key.trim().splitn(3, '+').nth(2).unwrap());
    let (mut root, mut records) = (None, 0);
    for line in bundle.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let field = |name: &str| line[name].as_str().unwrap();
        if line["type"] == "checkpoint" {
            let note: Vec<_> = field("note").lines().collect();
            let signature = base64(note[4].strip_prefix("— tollhouse ").unwrap());
            assert_eq!(signature[..4], Sha256::digest([b"tollhouse\n", &key[..]].concat())[..4]);
            aws_lc_rs::signature::UnparsedPublicKey::new(&aws_lc_rs::signature::ED25519, &key[1..])
                .verify((note[..3].join("\n") + "\n").as_bytes(), &signature[4..])
                .unwrap();
            let hash = base64(note[2])[..].try_into().unwrap();
            root = Some(RootHash::<Sha256>::new(hash, note[1].parse().unwrap()));
        } else if line["type"] == "record" {
            let leaf: Value = serde_json::from_str(field("leaf")).unwrap();
            let index = id(&leaf).rsplit_once('-').unwrap().1.parse().unwrap();
            let proof = line["proof"].as_array().unwrap().iter();
            let proof = proof.flat_map(|hash| base64(hash.as_str().unwrap())).collect();
            let (root, proof) = (root.as_ref().unwrap(), InclusionProof::from_bytes(proof));
            root.verify_inclusion(&field("leaf").as_bytes().to_vec(), index, &proof).unwrap();
            let salted = [hex::decode(field("salt")).unwrap(), field("content").into()].concat();
            assert_eq!(leaf["commitment"], hex::encode(Sha256::digest(salted)));
            records += 1;
        }
    }
    records
}

#[tokio::test]
async fn a_bundle_is_checked_with_a_public_key_and_any_change_to_it_shows() {
    let api = Upstream::plain("api.test").await;
    let list = "partner@example.com\n";
    let mut gate = permitting(&api).file("policies/lists/partners.txt", list).start().await;
    let (coder, other) = (gate.agent("coder").await, gate.agent("other").await);
    post(&coder, api.url("/first"), "mine").await;
    post(&other, api.url("/second"), "theirs").await;
    gate.stop().await;
    let old_key = gate.cli(&["audit", "key"]).await.ok();
    gate.start_again().await;
    let key = gate.cli(&["audit", "key", "--rotate"]).await.ok();
    assert_eq!(gate.cli(&["audit", "key", "--all"]).await.ok(), format!("{old_key}{key}"));
    post(&gate.agent("coder").await, api.url("/third"), "mine too").await;
    gate.outcomes(3).await;

    let bundle = gate.cli(&["audit", "export", "--actor", "coder-1"]).await.ok();
    assert!(bundle.contains("mine too") && !bundle.contains("theirs"));
    assert_has(&verify_elsewhere(&bundle, &key).await.ok(), &["4 records of actor coder-1 in 2"]);
    assert_eq!(verify_independently(&bundle, &key), 4);
    verify_elsewhere(&format!("\u{feff}{}\r\n", bundle.replace('\n', "\r\n")), &key).await.ok();

    // The running gateway has taken up the new key, so the old one signed only the first log.
    let by_old_key = verify_elsewhere(&bundle, &old_key).await.failed();
    assert_eq!(by_old_key.matches("did not sign this checkpoint").count(), 1, "{by_old_key}");
    let first = show(&gate, &["--actor", "coder-1"]).await.remove(0);
    let whole = gate.cli(&["audit", "export", "--actor", "coder-1", "--all-rules"]).await.ok();
    verify_elsewhere(&whole, &key).await.ok();
    assert!(whole.contains(list.trim()) && !bundle.contains(list.trim()));
    let without = |gone: &str| {
        bundle.split_inclusive('\n').filter(|line| !line.contains(gone)).collect::<String>()
    };
    for (changed, finding) in [
        (bundle.replace("/first", "/fir5t"), format!("{}: its content was altered", id(&first))),
        (bundle.replacen("allow", "deny", 1), format!("{}: it or its proof", id(&first))),
        (bundle.replace("permit (", "forbid ("), "changed, added or removed".into()),
        (whole.replace("permit (", "forbid ("), "its rules are missing or were altered".into()),
        (without("/third"), "changed, added or removed".into()),
        (without(r#""type":"end""#), "cut short".into()),
    ] {
        assert_has(&verify_elsewhere(&changed, &key).await.failed(), &[&finding]);
    }
}
