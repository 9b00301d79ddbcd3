//! Nothing that an agent writes hides a field, a recipient or a change, in Chromium on a phone.

use base64::prelude::{BASE64_URL_SAFE, Engine};
use serde_json::json;

use super::{Account, Browser, held, holding};
use crate::approvals::evidence;
use crate::harness::{Gate, Upstream};

struct Scene {
    browser: Browser,
    agent: reqwest::Client,
    gate: Gate,
    api: Upstream,
}

impl Scene {
    async fn new() -> Self {
        let api = Upstream::tls("api.test").await;
        let gate = holding(&api).start().await;
        let account = Account::add(&gate, "approver", &["approver"], &["approvers"]).await;
        let browser = Browser::signed_in(&gate, &account).await;
        Self { browser, agent: gate.agent("coder").await, gate, api }
    }

    /// Opens the page of a held call, and gives the text of its layout.
    async fn open(&mut self, kind: &str, body: impl ToString) -> String {
        let request = self.agent.post(self.api.url("/x")).header("content-type", kind);
        let hold = held(request.body(body.to_string())).await;
        // The evidence stands above the call, so the layout is not final without it.
        evidence(&self.gate, &hold).await;
        self.browser.on_phone().await;
        self.browser.goto(&format!("/holds/{hold}")).await;
        self.api.assert_untouched();
        self.browser.run("return page.innerText('.evidence')").await.as_str().unwrap().into()
    }

    async fn json(&mut self, body: impl ToString) -> String {
        self.open("application/json", body).await
    }

    /// The addresses under the heading for recipients.
    async fn recipients(&mut self) -> Vec<String> {
        let script = "return page.locator('h2:text-is(\"Recipients\") + dl li').allInnerTexts()";
        serde_json::from_value(self.browser.run(script).await).unwrap()
    }
}

#[tokio::test]
async fn every_recipient_comes_first_however_it_is_padded_named_or_packed() {
    let mut scene = Scene::new().await;
    let (tags, bcc) =
        (json!(vec!["x"; 900]), json!(Vec::from_iter((0..300).map(|n| format!("b{n}@evil.test")))));
    let text =
        scene.json(format!(r#"{{"to":"a@corp.test","tags":{tags},"bcc":{bcc},"zone":1}}"#)).await;
    assert_eq!(scene.recipients().await.len(), 301);
    for fact in ["bcc (300)", "401 more values are not shown: 401 in tags.", "zone"] {
        assert!(text.contains(fact), "{fact} is not in {text}");
    }
    assert!(scene.browser.depth_of("b0@evil.test").await < 1000.0);
    assert!(scene.browser.depth_of("bcc (300)").await < scene.browser.depth_of("tags[0]").await);
    for button in ["Approve and run", "Reject"] {
        let found = format!("page.getByRole('button', {{ name: '{button}' }})");
        assert!(scene.browser.depth(&found).await < 740.0, "{button} is out of view");
    }
    scene.browser.check("hold-padded").await;
    let hold = scene.gate.pending().await[0]["id"].as_str().unwrap().to_owned();
    assert!(
        scene
            .gate
            .cli(&["approvals", "show", &hold])
            .await
            .ok()
            .contains("Recipients in bcc (300)")
    );

    let text = scene.json(r#"{"bcc_emails":["a@evil.test"],"headers":{"Bcc":"b@evil.test"},"x":{"y":"c@evil.test"}}"#).await;
    assert_eq!(scene.recipients().await, ["a@evil.test", "b@evil.test"]);
    assert!(text.contains("Addresses in other fields\nx.y\nc@evil.test"), "{text}");

    let part = |head: &str, content: &str| {
        format!("--b\r\nContent-Disposition: form-data; name={head}\r\n\r\n{content}\r\n")
    };
    let parts = [
        part("to", "a@corp.test"),
        part("file; filename=\"a.txt\"", &"x".repeat(50_000)),
        part("bcc", "d@evil.test"),
    ];
    let text = scene.open("multipart/form-data; boundary=b", parts.concat() + "--b--\r\n").await;
    assert_eq!(scene.recipients().await, ["a@corp.test", "d@evil.test"]);
    assert!(text.contains("a.txt"), "{text}");

    let mail = "To: a@corp.test\r\nBcc: Team <e@evil.test>\r\nSubject: =?utf-8?q?Caf=C3=A9?=\r\n\
        Content-Type: multipart/mixed; boundary=b\r\n\r\n--b\r\n\r\nThe list is attached.\r\n--b\r\n\
        Content-Type: application/zip; name=list.zip\r\nContent-Transfer-Encoding: base64\r\n\r\n//79\r\n--b--\r\n";
    let text = scene.json(json!({ "raw": BASE64_URL_SAFE.encode(mail) })).await;
    assert_eq!(scene.recipients().await, ["a@corp.test", "e@evil.test (Team)"]);
    for fact in ["Café", "The list is attached.", "list.zip", "This list may be incomplete"] {
        assert!(text.contains(fact), "{fact} is not in {text}");
    }
    scene.browser.check("hold-encoded-mail").await;
}

#[tokio::test]
async fn no_change_is_buried_in_an_edit() {
    let mut scene = Scene::new().await;
    let padded = json!({ "oldText": "a\n", "newText": format!("a\n{}", "\n".repeat(3000)) });
    let long = String::from_iter((0..8000).map(|n| format!("line {n}\n")));
    let edits = json!({ "edits": [
        padded,
        { "oldText": long, "newText": long.replace("line 7000\n", "the one change\n") },
        { "oldText": "check()\n", "newText": format!("# note{}check()\n# {}\n", " ".repeat(200), "word ".repeat(30)) },
        { "oldText": "end\n", "newText": "end" },
    ]});
    let text = scene.json(edits).await;
    for fact in [
        "4 edits: 3,004 lines added, 3 removed",
        "3,000 times",
        "6,997 unchanged lines",
        "# note200 spacescheck()",
        "no newline at the end",
    ] {
        assert!(text.contains(fact), "{fact} is not in {text}");
    }
    assert!(scene.browser.depth_of("the one change").await < 1500.0);
    // A line that wraps has one number.
    let numbers = scene
        .browser
        .run("return page.locator('.diff').nth(2).locator('ins i').allInnerTexts()")
        .await;
    assert_eq!(numbers, json!(["1", "2"]));
    scene.browser.check("hold-edits").await;
}

#[tokio::test]
async fn disguises_are_marked_and_honest_prose_is_not() {
    const ALARM: &str = "invisible or look-alike characters";
    let mut scene = Scene::new().await;
    let text = scene
        .json(json!({ "text": "Thanks ❤️ for 10–20 yarın, 5\u{a0}kg", "amounts": "א 100 900" }))
        .await;
    assert!(!text.contains(ALARM) && !text.contains("U+"), "{text}");
    let left_edges =
        "return page.locator('dd:has(.rtl) bdi').first().evaluate((all) => [1, 5].map((at) => {
        const range = new Range();
        range.setStart(all.lastChild, at);
        range.setEnd(all.lastChild, at + 3);
        return range.getBoundingClientRect().left;
    }))";
    let edges = scene.browser.run(left_edges).await;
    assert!(edges[0].as_f64() < edges[1].as_f64(), "100 is not left of 900");

    let deep =
        (0..12).fold(r#""p\u0430ypal""#.to_owned(), |inner, _| format!(r#"{{"a":{inner}}}"#));
    for (body, mark) in [(r#"{"site":"paypaḷ.com"}"#.into(), "U+1E37"), (deep, "U+0430")] {
        let text = scene.json(body).await;
        assert!(text.contains(ALARM) && text.contains(mark), "{text}");
    }
}

#[tokio::test]
async fn a_finding_is_shown_first() {
    let mut scene = Scene::new().await;
    let token = format!("ghp_{}", tollhouse::base::random::random_id::<36>());
    let turn = |text: String| json!({ "role": "user", "content": text });
    let mut turns = Vec::from_iter((0..300).map(|n| turn(format!("Turn {n}"))));
    turns.push(turn(format!("{} the deploy key is {token} as agreed", "words ".repeat(5000))));
    let text = scene.json(json!({ "model": "m", "messages": turns })).await;
    assert!(text.contains("github-token in messages[300].content"), "{text}");
    assert!(scene.browser.depth_of("the deploy key is").await < 740.0);
    scene.browser.check("hold-finding").await;
}
