use crate::audit::tree::{Hash, Prover, Subtree, Tree, root_from, sha256};

fn leaf(index: u64) -> Subtree {
    Subtree::leaf(index, &index.to_be_bytes())
}

/// The recursive definition of RFC 6962, section 2.1.
fn root_by_definition(start: u64, size: u64) -> Hash {
    if size == 1 {
        return sha256(&[&[0], &start.to_be_bytes()]);
    }
    let half = size.next_power_of_two() / 2;
    let left = root_by_definition(start, half);
    let right = root_by_definition(start + half, size - half);
    sha256(&[&[1], &left, &right])
}

#[test]
fn a_whole_subtree_stands_in_for_its_leaves() {
    let mut tree = Tree::default();
    (0..4).for_each(|index| tree.push(leaf(index)));
    tree.push(Subtree { start: 4, size: 4, hash: root_by_definition(4, 4) });
    for index in 8..40 {
        tree.push(leaf(index));
        assert_eq!(tree.root(), root_by_definition(0, index + 1));
    }
}

#[test]
fn only_siblings_join() {
    assert_eq!(leaf(2).join(&leaf(3)).unwrap().hash, root_by_definition(2, 2));
    assert_eq!(leaf(1).join(&leaf(2)), None);
    assert_eq!(leaf(0).join(&leaf(2)), None);
}

#[test]
fn a_proof_holds_for_its_own_leaf_and_position_alone() {
    for size in 2..20 {
        let mut prover = Prover::default();
        (0..size).for_each(|index| prover.push_wanted(leaf(index)));
        let root = Some(root_by_definition(0, size));
        for index in 0..size {
            let proof = prover.proof(index).unwrap();
            assert_eq!(root_from(&leaf(index), size, &proof), root);
            let moved = Subtree { start: (index + 1) % size, ..leaf(index) };
            assert_ne!(root_from(&moved, size, &proof), root);
            assert_eq!(root_from(&leaf(index), size, &[&*proof, &[[0; 32]]].concat()), None);
        }
    }
}
