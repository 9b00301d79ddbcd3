//! How requests to AWS are read, and which are refused unread.

use std::collections::BTreeSet;

use super::*;
use crate::harness::Upstream;

const KEYS: &str = "[[credential]]\nhost = 'amazonaws.com'\n[credential.aws]\naccess_key_id = 'the-gateways-key-id'\nsecret_access_key = 'the-gateways-secret'";
const FORM: (&str, &str) = ("content-type", "application/x-www-form-urlencoded");
const JSON: (&str, &str) = ("content-type", "application/x-amz-json-1.0");
const LIST: (&str, &str) = ("x-amz-target", "Api.ListThings");

fn signature(region: &str, service: &str) -> String {
    format!(
        "AWS4-HMAC-SHA256 Credential=A/20300101/{region}/{service}/aws4_request, SignedHeaders=host, Signature=0"
    )
}

#[tokio::test]
async fn what_is_malformed_or_names_two_operations_is_refused_with_nothing_sent() {
    let server = Upstream::tls("aws.test").await;
    let services = ["s3", "sts", "lambda", "dynamodb"];
    let setup = services.iter().fold(Gate::new(), |it, name| {
        it.host(&format!("{name}.eu-west-1.amazonaws.com"), server.address)
    });
    let gate = setup.policy(crate::harness::PERMIT_ALL).config(KEYS).start().await;
    let agent = gate.agent("coder").await;
    let own = |service| signature("eu-west-1", service);
    let hash = |value| [("x-amz-content-sha256", value)];
    let zeros = "0".repeat(64);
    for (request, signed, headers, body, words) in [
        ("GET s3 /b", "AWS4-HMAC-SHA256 Credential=A".into(), &[][..], "", "malformed"),
        ("GET s3 /b", "AWS key:older-form".into(), &[], "", "malformed"),
        ("GET s3 /b", signature("us-east-1", "s3"), &[], "", "the host is in eu-west-1"),
        ("DELETE s3 /b", own("sts"), &[], "", "the host for s3"),
        ("GET s3 /b?X-Amz-Credential=A", own("s3"), &[], "", "signed twice"),
        ("PUT s3 /b/k", own("s3"), &hash(zeros.as_str()), "a", "not the hash"),
        (
            "PUT s3 /b/k",
            own("s3"),
            &hash("STREAMING-AWS4-HMAC-SHA256-PAYLOAD"),
            "a",
            "payload signing",
        ),
        ("GET s3 /b/%2Fk", own("s3"), &[], "", "starts with a slash"),
        ("PUT s3 /b/k?acl&uploadId=1", own("s3"), &[], "", "two ways"),
        ("DELETE s3 /b/k?x-id=GetObject", own("s3"), &[], "", "two ways"),
        (
            "PUT s3 /b/k",
            own("s3"),
            &[("x-amz-copy-source", "b/%2e%2e/other/k")],
            "",
            "x-amz-copy-source",
        ),
        (
            "POST sts /?Action=GetCallerIdentity",
            own("sts"),
            &[FORM],
            "Action=AssumeRole",
            "two ways",
        ),
        (
            "POST sts /",
            own("sts"),
            &[FORM],
            "Action=GetCallerIdentity&%41ction=AssumeRole",
            "two ways",
        ),
        (
            "POST sts /",
            own("sts"),
            &[FORM],
            "Action=GetCallerIdentity&a=1;action=AssumeRole",
            "two ways",
        ),
        ("POST sts /", own("sts"), &[FORM, LIST], "Action=AssumeRole", "two ways"),
        ("POST sts /x", own("sts"), &[FORM], "Action=AssumeRole", "two ways"),
        (
            "POST dynamodb /",
            own("dynamodb"),
            &[JSON, LIST, ("x-amz-target", "Api.DeleteTable")],
            "{}",
            "two ways",
        ),
        (
            "POST dynamodb /service/Api/operation/DeleteTable",
            own("dynamodb"),
            &[JSON, LIST],
            "{}",
            "two ways",
        ),
        (
            "DELETE lambda /2015-03-31/functions/a?Action=ListFunctions",
            own("lambda"),
            &[],
            "",
            "two ways",
        ),
    ] {
        let [method, service, target] = Vec::from_iter(request.split(' '))[..] else {
            unreachable!()
        };
        let url = format!("https://{service}.eu-west-1.amazonaws.com{target}");
        let sent =
            agent.request(method.parse().unwrap(), url).header("authorization", signed).body(body);
        let answer = headers
            .iter()
            .fold(sent, |it, (name, value)| it.header(*name, *value))
            .send()
            .await
            .unwrap();
        assert_eq!(answer.status(), 400, "{request} {body}");
        assert_says(&answer.text().await.unwrap(), &["TollhouseBadRequest", words]);
    }
    server.assert_untouched();
}

#[tokio::test]
async fn a_customers_server_and_an_unsigned_request_get_no_signature() {
    for (host, signed) in
        [("abc123.execute-api.eu-west-1.amazonaws.com", true), ("b.s3.amazonaws.com", false)]
    {
        let server = Upstream::tls(host).await;
        let gate = Gate::new()
            .upstream(&server)
            .policy(crate::harness::PERMIT_ALL)
            .config(KEYS)
            .start()
            .await;
        let request = gate.agent("coder").await.get(server.url("/a"));
        let request = if signed {
            request.header("authorization", signature("eu-west-1", "execute-api"))
        } else {
            request
        };
        assert_eq!(request.send().await.unwrap().status(), 200);
        assert!(!format!("{:?}", server.seen()).contains("the-gateways"), "{:?}", server.seen());
    }
}

#[tokio::test]
async fn with_sts_down_nothing_is_sent() {
    let s3 = Upstream::tls("s3.amazonaws.com").await;
    let setup = with_pack("aws")
        .upstream(&s3)
        .config(&format!("{KEYS}\nrole = 'arn:aws:iam::123456789012:role/a'"));
    let closed = (setup.agents().ip(), 1).into();
    let gate = setup.host("sts.us-east-1.amazonaws.com", closed).start().await;
    let mut shell = Shell::start(&gate);
    assert_says(
        &shell.failed("AWS_MAX_ATTEMPTS=1 aws s3 ls --endpoint-url https://s3.amazonaws.com").await,
        &["token endpoint", "Nothing was sent"],
    );
    assert_says(&gate.stderr(), &["role/a"]);
    s3.assert_untouched();
}

/// With no permit, so nothing leaves.
#[tokio::test]
async fn an_operation_is_read_as_botocore_means_it_or_is_unknown() {
    let gate = with_clients().config(KEYS).start().await;
    let mut shell = Shell::start(&gate);
    let survey = "python $SCRIPTS/survey.py operations s3 lambda eks route53 bedrock-runtime iam sqs dynamodb cloudwatch";
    let made = shell.ok(survey).await;
    assert!(
        !made.contains(" 400"),
        "{:?}",
        Vec::from_iter(made.lines().filter(|it| it.contains(" 400")))
    );
    let mut known = BTreeSet::new();
    for call in calls(&gate).await.iter().filter(|call| !call["api"].is_null()) {
        let headers = call["headers"].to_string();
        let (service, read) = (
            call["api"]["aws"]["service"].as_str().unwrap(),
            call["api"]["aws"]["operation"].as_str().unwrap(),
        );
        // S3 has older names for two settings.
        let names = [read, read.trim_end_matches("Configuration")];
        let is_right = names.iter().any(|name| headers.contains(&format!("\"{name}\"")));
        let may_be_unknown = !["iam", "sqs", "dynamodb", "monitoring"].contains(&service);
        assert!(
            is_right
                || read.is_empty() && may_be_unknown
                || headers.contains("ListDirectoryBuckets"),
            "{read} {call}"
        );
        known.insert(format!("{service} {read}"));
    }
    let table = std::fs::read_to_string(tools::source("gateway/model/call/aws/rest.txt")).unwrap();
    for row in table.lines().map(|line| Vec::from_iter(line.split_whitespace())) {
        let [service, _, _, name] = row[..] else { continue };
        assert!(
            service == "s3-control" || known.contains(&format!("{service} {name}")),
            "{row:?} {:?}",
            Vec::from_iter(made.lines().filter(|it| it.starts_with(service)))
        );
    }
    assert!(known.iter().filter(|it| it.starts_with("s3 ")).count() > 70, "{known:?}");
}

#[tokio::test]
async fn every_operation_that_returns_keys_is_denied() {
    // So that one which the pack misses is not sent.
    let hold_all = r#"@approval("approvers") forbid (principal, action, resource);"#;
    let gate = with_pack("aws").policy(hold_all).config(KEYS).start().await;
    let mut shell = Shell::start(&gate);
    let made = shell.ok("python $SCRIPTS/survey.py credentials").await;
    let missed = Vec::from_iter(
        made.lines().filter(|line| !line.ends_with(" 403") && !line.ends_with(" unsent")),
    );
    assert!(made.matches(" 403").count() >= 30 && missed.is_empty(), "{missed:#?}");
}
