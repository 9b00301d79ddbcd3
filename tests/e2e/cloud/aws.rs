//! boto3, the AWS CLI and OpenTofu under `run`.

use std::time::Duration;

use super::aws_servers::Aws;
use super::*;
use crate::operations::peak_memory;

const OWN: &str = "pack.aws = { buckets = ['ours'], accounts = ['123456789012'] }";

async fn gateway(aws: &Aws) -> Gate {
    aws.behind(with_pack("aws").config(OWN), "amazonaws.com", "").start().await
}

#[tokio::test]
async fn the_cli_reads_and_uploads_a_deletion_is_held_and_no_key_gets_in() {
    let aws = Aws::start().await;
    aws.directly(&format!("s3.put_object(Bucket='ours', Key='state', Body='key={}')", aws.secret))
        .await;
    let gate = gateway(&aws).await;
    let mut shell = Shell::start(&gate);
    let seen = shell.ok(
        r#"echo '{"_method": "DELETE"}' > a.json
        aws s3 cp a.json 's3://ours/é +%/a.json'
        aws s3 cp 's3://ours/é +%/a.json' s3://ours/copy --copy-props none
        aws s3 cp s3://ours/copy - | cmp - a.json
        aws s3 ls --recursive s3://ours
        gzip -c a.json > a.gz; aws s3 cp a.gz s3://ours/ --content-encoding gzip --content-type text/plain
        aws s3 cp s3://ours/a.gz - | cmp - a.gz
        aws sts get-caller-identity; aws ec2 describe-vpcs; aws dynamodb list-tables; aws iam list-access-keys --user-name gateway
        env; cat /proc/*/environ /proc/*/cmdline || true
        aws s3 cp s3://ours/state - || true"#,
    ).await;
    assert_says(&seen, &["user/gateway", "vpc-", "TableNames", "AccessKeyId"]);

    for (command, words) in [
        (
            "aws sts assume-role --role-arn arn:aws:iam::123456789012:role/a --role-session-name a1",
            "aws-no-sign-in",
        ),
        ("aws s3api put-object --bucket ours --key a/./b", "segment"),
        ("aws iam create-access-key --user-name gateway", "aws-no-credentials"),
        (
            "curl -sS --fail-with-body \"$(aws s3 presign s3://ours/copy)\"",
            "presigned with the placeholder",
        ),
    ] {
        assert_says(&shell.failed(command).await, &["Tollhouse", words]);
    }

    aws.directly("s3.create_bucket(Bucket='old')").await;
    let delete = "aws s3api delete-bucket --bucket old --endpoint-url https://s3.us-east-1.amazonaws.com --cli-read-timeout 9";
    let delete = &format!("aws configure set s3.addressing_style path; {delete}");
    for _ in 0..2 {
        assert_says(&shell.failed(delete).await, &["TollhousePending", "awaiting approval"]);
    }
    let hold = only_hold(&gate).await;
    assert_says(&gate.cli(&["approvals", "show", &hold]).await.ok(), &["s3 DeleteBucket old"]);
    aws.directly("s3.head_bucket(Bucket='old')").await;
    gate.approve(&hold).await;
    shell.ok(delete).await;
    aws.directly("s3.create_bucket(Bucket='old')").await;
    shell.failed(delete).await;
    aws.directly("s3.head_bucket(Bucket='old')").await;

    let all = seen + &whole_log(&gate).await;
    assert!(!all.contains(&aws.secret) && !all.contains(&aws.key_id));
}

#[tokio::test]
async fn a_multipart_upload_streams_and_a_secret_in_a_part_cuts_it() {
    let aws = Aws::start().await;
    let gate = gateway(&aws).await;
    let mut shell = Shell::start(&gate);
    let before = peak_memory(&gate);
    shell.ok("yes 'a line of text' | head -c 120M > big; aws s3 cp --quiet big s3://ours/").await;
    assert!(peak_memory(&gate) - before < 60, "{before} to {} MiB", peak_memory(&gate));

    shell.ok("aws s3 cp s3://ours/big - | cmp - big").await;

    // boto3 sends chunks of 1 MiB, so the token lies across two.
    let token = "'ghp_' + 'a1B2c3' * 6";
    let upload = format!(
        "boto3.client('s3').put_object(Bucket='ours', Key='leak', ContentType='image/png', Body='.' * (2**21 - 10) + {token} + '.' * 99)"
    );
    shell.failed(&format!("AWS_MAX_ATTEMPTS=1 python -c \"import boto3; {upload}\"")).await;
    assert_says(&whole_log(&gate).await, &["github-token"]);
    assert_eq!(aws.directly("print(s3.list_objects_v2(Bucket='ours')['KeyCount'])").await, "1\n");
}

#[tokio::test]
async fn a_role_is_assumed_in_the_actors_name() {
    let aws = Aws::start().await;
    let allow = |more| {
        format!(
            r#"'{{"Version":"2012-10-17","Statement":[{{"Effect":"Allow","Action":"*",{more}}}]}}'"#
        )
    };
    let (trust, rights) = (allow(r#""Principal":{"AWS":"*"}"#), allow(r#""Resource":"*""#));
    aws.directly(&format!(
        "iam.create_role(RoleName='agents', AssumeRolePolicyDocument={trust})
iam.put_role_policy(RoleName='agents', PolicyName='all', PolicyDocument={rights})"
    ))
    .await;
    let gate = aws
        .behind(with_pack("aws"), "amazonaws.com", "role = 'arn:aws:iam::123456789012:role/agents'")
        .start()
        .await;
    let mut shell = Shell::start(&gate);
    let who = "import boto3; print(boto3.client('sts').get_caller_identity()['Arn'], boto3.client('dynamodb').list_tables())";
    assert_says(
        &shell.ok(&format!("python -c \"{who}\"")).await,
        &["assumed-role/agents/coder-", "TableNames"],
    );
}

#[tokio::test]
async fn another_s3_server_is_signed_for_and_aws_is_not() {
    let aws = Aws::start().await;
    let gate = aws.behind(with_pack("aws").config(OWN), "minio.test", "").start().await;
    let mut shell = Shell::start(&gate);
    let list = |at| {
        format!(
            "python -c \"import boto3; print(boto3.client('s3', endpoint_url={at}).list_objects_v2(Bucket='ours'))\""
        )
    };
    assert_says(&shell.ok(&list("'https://minio.test'")).await, &["KeyCount"]);
    assert_says(&shell.failed(&list("None")).await, &["403"]);
}

const MAIN: &str = r#"
terraform {
  required_providers {
    aws = { source = "registry.terraform.io/hashicorp/aws" }
  }
}
provider "aws" {}
resource "aws_iam_user" "reports" {
  name = "reports"
}
resource "aws_s3_object" "note" {
  bucket  = "ours"
  key     = "note"
  content = "hello"
}
"#;

#[tokio::test]
async fn opentofu_plans_freely_and_its_apply_waits_for_a_person() {
    let aws = Aws::start().await;
    let setup =
        with_pack("aws").config(OWN).config("approval.wait = '60s'").file("work/main.tf", MAIN);
    let gate = aws.behind(setup, "amazonaws.com", "").start().await;
    let mut shell = Shell::start(&gate);
    let plugins = tools::installed("cloud").join("conda/plugins");
    shell.ok(&format!("tofu init -plugin-dir {plugins:?}; tofu plan")).await;
    assert!(gate.pending().await.is_empty());

    let mut approved = Vec::new();
    let approver = async {
        loop {
            for hold in gate.pending().await {
                assert_eq!(aws.directly("print(len(iam.list_users()['Users']))").await, "1\n");
                approved.push(hold["summary"].to_string());
                gate.approve(hold["id"].as_str().unwrap()).await;
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    tokio::select! {
        _ = shell.ok( "tofu apply -auto-approve; tofu plan -detailed-exitcode") => {},
        never = approver => never,
    }
    assert!(approved.len() == 1 && approved[0].contains("iam CreateUser"), "{approved:?}");
    let made = "print(len(iam.list_users()['Users']), s3.get_object(Bucket='ours', Key='note')['Body'].read())";
    assert_eq!(aws.directly(made).await, "2 b'hello'\n");
}
