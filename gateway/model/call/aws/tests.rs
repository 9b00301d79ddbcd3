use super::*;

#[test]
fn only_hosts_that_aws_itself_serves_are_endpoints() {
    let read = |host: &str| {
        let Endpoint { service, region, bucket } =
            Endpoint::of(&host.parse().unwrap(), DOMAINS[0])?;
        Some(
            [service, region.unwrap_or_default(), bucket.unwrap_or_default()]
                .join(" ")
                .trim()
                .to_owned(),
        )
    };
    for (host, expected) in [
        ("iam.amazonaws.com", "iam"),
        ("sts-fips.us-gov-west-1.amazonaws.com", "sts us-gov-west-1"),
        ("api.ecr.eu-west-1.amazonaws.com", "ecr eu-west-1"),
        ("ec2.eu-west-1.api.aws", "ec2 eu-west-1"),
        ("123456789012.ddb.eu-west-1.amazonaws.com", "dynamodb eu-west-1"),
        ("a.b.s3.dualstack.eu-west-1.amazonaws.com", "s3 eu-west-1 a.b"),
        ("logs.s3-us-west-2.amazonaws.com", "s3 us-west-2 logs"),
        ("iam.s3.amazonaws.com", "s3  iam"),
        ("api.s3.eu-west-1.amazonaws.com", "s3 eu-west-1 api"),
    ] {
        assert_eq!(read(host).as_deref(), Some(expected), "{host}");
    }
    for host in [
        "amazonaws.com",
        "evilamazonaws.com",
        "iam.amazonaws.com.example.com",
        "a1b2c3d4e5.execute-api.eu-west-1.amazonaws.com",
        "ec2-1-2-3-4.compute-1.amazonaws.com",
        "ec2-1-2-3-4.eu-west-1.compute.amazonaws.com",
        "api.elb.eu-west-1.amazonaws.com",
        "shop-1.eu-west-1.elb.amazonaws.com",
        "db.abc.eu-west-1.rds.amazonaws.com",
        "api.s3-website.eu-west-1.amazonaws.com",
        "api.s3-website-eu-west-1.amazonaws.com",
        "a-123456789012.s3-object-lambda.eu-west-1.amazonaws.com",
        "123456789012.dkr.ecr.eu-west-1.amazonaws.com",
    ] {
        assert_eq!(read(host), None, "{host}");
    }
}
