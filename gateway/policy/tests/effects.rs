//! Entries that leave something unsaid never make an effect milder.

use super::*;
use Effect::{Irreversible, Read, Write};

fn with_entry(keys: &str) -> Rules {
    let entry = format!("[[effect]]\nhost = 'a.test'\n{keys}");
    compile(&[("a.cedar", ALL), ("effects.toml", &entry)]).unwrap()
}

fn effect(rules: &Rules, method: &str, path: &str) -> Effect {
    ask(rules, &format!("request = '{method} https://a.test{path}'")).effect
}

#[test]
fn an_entry_with_no_method_lowers_only_the_methods_that_suit_it() {
    let methods = ["GET", "POST", "PATCH", "DELETE", "PURGE"];
    for (keys, effects) in [
        ("is = 'read'", [Read, Irreversible, Irreversible, Irreversible, Irreversible]),
        ("is = 'write'", [Write, Write, Write, Irreversible, Irreversible]),
        ("is = 'irreversible'", [Irreversible; 5]),
        (
            "is = 'read'\nmethod = ['POST', 'DELETE']",
            [Read, Read, Irreversible, Read, Irreversible],
        ),
    ] {
        let rules = with_entry(keys);
        assert_eq!(methods.map(|method| effect(&rules, method, "/x")), effects, "{keys}");
    }
}

#[test]
fn an_entry_gives_no_summary_for_a_method_that_it_does_not_suit() {
    let rules = with_entry("is = 'write'\nsummary = 'Save a draft'");
    let summary = |method: &str| {
        rules.summary(&test_case(&format!("request = '{method} https://a.test/x'")).call().unwrap())
    };
    assert_eq!(summary("POST"), "Save a draft");
    assert_eq!(summary("DELETE"), "DELETE https://a.test/x");
}

#[test]
fn another_spelling_of_an_entrys_path_raises_an_effect_and_never_lowers_one() {
    let spellings = ["/purge", "/purge/", "/Purge", "/PURGE/"];
    for pattern in spellings.into_iter().chain(["*/Purge/", "/{Name}/"]) {
        let raising = with_entry(&format!("path = '{pattern}'\nis = 'irreversible'"));
        for path in spellings {
            assert_eq!(effect(&raising, "GET", path), Irreversible, "{pattern} {path}");
        }
        assert_eq!(effect(&raising, "GET", "/purge/log"), Read, "{pattern}");
    }
    for pattern in ["*/", "*;*", "*%2F*"] {
        let narrow = with_entry(&format!("path = '{pattern}'\nis = 'irreversible'"));
        assert_eq!(effect(&narrow, "GET", "/purge/log"), Read, "{pattern}");
    }
    for pattern in spellings {
        let lowering = with_entry(&format!("path = '{pattern}'\nmethod = 'POST'\nis = 'read'"));
        for path in spellings {
            assert_eq!(
                effect(&lowering, "POST", path) == Read,
                path == pattern,
                "{pattern} {path}"
            );
        }
    }
}
