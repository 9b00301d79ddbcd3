//! MinIO for S3, and moto for the rest. Both verify signatures, under AWS's own host names.

use std::net::SocketAddr;
use std::process::Stdio;

use tempfile::TempDir;
use tokio::process::Child;

use crate::harness::{Gate, Setup, authority_pem, eventually, run, server_pem_for, tools};

const S3: [&str; 5] = [
    "s3.amazonaws.com",
    "s3.us-east-1.amazonaws.com",
    "ours.s3.amazonaws.com",
    "ours.s3.us-east-1.amazonaws.com",
    "minio.test",
];
const OTHERS: [&str; 5] = [
    "sts.amazonaws.com",
    "sts.us-east-1.amazonaws.com",
    "iam.amazonaws.com",
    "dynamodb.us-east-1.amazonaws.com",
    "ec2.us-east-1.amazonaws.com",
];

pub struct Aws {
    pub key_id: String,
    pub secret: String,
    s3: SocketAddr,
    others: SocketAddr,
    _servers: [Child; 2],
    folder: TempDir,
}

async fn listening(address: SocketAddr) {
    eventually("a server", async || tokio::net::TcpStream::connect(address).await.ok()).await;
}

impl Aws {
    pub async fn start() -> Self {
        let (folder, ip) = (TempDir::new().unwrap(), Gate::new().agents().ip());
        let (s3, others) = (SocketAddr::new(ip, 9000), SocketAddr::new(ip, 5000));
        let pem = server_pem_for(&[&S3[..], &OTHERS, &[&ip.to_string()]].concat());
        let (certificate, key) = pem.split_at(pem.find("-----BEGIN PRIVATE").unwrap());
        for (name, text) in
            [("public.crt", certificate), ("private.key", key), ("ca.pem", &authority_pem())]
        {
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        let spawn = |program: &str, args: String, variables: &[(&str, &str)]| {
            let mut command = tools::clean(tools::installed("cloud").join(program));
            command.current_dir(&folder).args(args.split(' ')).envs(variables.iter().copied());
            command
                .env("HOME", folder.path())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap()
        };
        // The first calls make the user whose signatures it then checks.
        let moto = spawn(
            "venv/bin/moto_server",
            format!("-H {ip} -p 5000 --ssl-cert public.crt --ssl-key private.key"),
            &[("INITIAL_NO_AUTH_ACTION_COUNT", "3")],
        );
        listening(others).await;
        let mut first = tools::python("cloud");
        first
            .arg(tools::source("tests/e2e/cloud/scripts/first_user.py"))
            .arg(format!("https://{others}"));
        let keys = run(first.env("AWS_CA_BUNDLE", folder.path().join("ca.pem"))).await.ok();
        let (key_id, secret) = keys.trim().split_once(' ').unwrap();
        let minio = spawn(
            "conda/bin/minio",
            format!("server data --address {s3} --certs-dir ."),
            &[
                ("MINIO_ROOT_USER", key_id),
                ("MINIO_ROOT_PASSWORD", secret),
                ("MINIO_DOMAIN", "s3.amazonaws.com,s3.us-east-1.amazonaws.com"),
                ("MINIO_UPDATE", "off"),
                ("MINIO_BROWSER", "off"),
            ],
        );
        listening(s3).await;
        let aws = Self {
            key_id: key_id.into(),
            secret: secret.into(),
            s3,
            others,
            _servers: [moto, minio],
            folder,
        };
        aws.directly("s3.create_bucket(Bucket='ours')").await;
        aws
    }

    /// Python with the clients `s3` and `iam`, past the gateway.
    pub async fn directly(&self, code: &str) -> String {
        let (s3, others) = (self.s3, self.others);
        let clients = format!(
            "import boto3\ns3 = boto3.client('s3', endpoint_url='https://{s3}')\niam = boto3.client('iam', endpoint_url='https://{others}')"
        );
        let mut python = tools::python("cloud");
        python
            .env("AWS_CA_BUNDLE", self.folder.path().join("ca.pem"))
            .env("AWS_DEFAULT_REGION", "us-east-1");
        // MinIO answers 503 for a while after it listens.
        python.env("AWS_MAX_ATTEMPTS", "10");
        python.env("AWS_ACCESS_KEY_ID", &self.key_id).env("AWS_SECRET_ACCESS_KEY", &self.secret);
        run(python.arg("-c").arg(format!("{clients}\n{code}"))).await.ok()
    }

    /// `more` goes into `[credential.aws]`.
    pub fn behind(&self, setup: Setup, host: &str, more: &str) -> Setup {
        let hosts =
            S3.map(|it| (it, self.s3)).into_iter().chain(OTHERS.map(|it| (it, self.others)));
        let setup = hosts.fold(setup, |setup, (name, address)| setup.host(name, address));
        setup.env("KEY_ID", &self.key_id).env("SECRET", &self.secret).config(&format!(
            "[[credential]]\nhost = '{host}'\n[credential.aws]\naccess_key_id = '${{KEY_ID}}'\nsecret_access_key = '${{SECRET}}'\n{more}"
        ))
    }
}
