//! S3 names an operation by the method, by whether there is a bucket and a key, and by a parameter.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

use super::{Request, in_two_ways};
use crate::model::{HttpCall, Path};

/// They say which part of the answer is wanted, and never what is done.
const PLAIN_PARAMETERS: [&str; 19] = [
    "bucket-region",
    "continuation-token",
    "delimiter",
    "encoding-type",
    "fetch-owner",
    "id",
    "key-marker",
    "marker",
    "max-buckets",
    "max-keys",
    "max-parts",
    "max-uploads",
    "part-number-marker",
    "partNumber",
    "prefix",
    "start-after",
    "upload-id-marker",
    "version-id-marker",
    "versionId",
];

/// A bucket's settings by their parameter, as named after Get, Put or Delete.
const BUCKET_SETTINGS: [(&str, &str); 19] = [
    ("accelerate", "BucketAccelerateConfiguration"),
    ("acl", "BucketAcl"),
    ("cors", "BucketCors"),
    ("encryption", "BucketEncryption"),
    ("lifecycle", "BucketLifecycleConfiguration"),
    ("location", "BucketLocation"),
    ("logging", "BucketLogging"),
    ("notification", "BucketNotificationConfiguration"),
    ("object-lock", "ObjectLockConfiguration"),
    ("ownershipControls", "BucketOwnershipControls"),
    ("policy", "BucketPolicy"),
    ("policyStatus", "BucketPolicyStatus"),
    ("publicAccessBlock", "PublicAccessBlock"),
    ("replication", "BucketReplication"),
    ("requestPayment", "BucketRequestPayment"),
    ("tagging", "BucketTagging"),
    ("versioning", "BucketVersioning"),
    ("website", "BucketWebsite"),
    ("abac", "BucketAbac"),
];
const OBJECT_SETTINGS: [(&str, &str); 5] = [
    ("acl", "ObjectAcl"),
    ("attributes", "ObjectAttributes"),
    ("legal-hold", "ObjectLegalHold"),
    ("retention", "ObjectRetention"),
    ("tagging", "ObjectTagging"),
];

pub(super) fn read(
    call: &HttpCall,
    in_host: Option<String>,
    request: &mut Request,
) -> Result<(), String> {
    let path = call.path.raw().strip_prefix('/').unwrap_or_default();
    let (bucket, key) = match &in_host {
        Some(bucket) => (bucket.as_str(), path),
        None => path.split_once('/').unwrap_or((path, "")),
    };
    if !is_bucket(bucket) && (in_host.is_some() || !path.is_empty()) {
        return Err("The path does not start with the name of a bucket.".into());
    }
    let key = decoded_key(key)?;
    request.bucket = Some(bucket.to_owned()).filter(|it| !it.is_empty());
    request.key = Some(key).filter(|it| !it.is_empty());
    (request.source_bucket, request.source_key) = source(call)?.unzip();

    let pairs = Vec::from_iter(form_urlencoded::parse(
        call.query.as_deref().unwrap_or_default().as_bytes(),
    ));
    if call.headers.contains_key("x-amz-target") || pairs.iter().any(|(name, _)| name == "Action") {
        return Err(in_two_ways("its method and path", "Action or X-Amz-Target"));
    }
    let is_plain = |name: &str| PLAIN_PARAMETERS.contains(&name) || name.starts_with("response-");
    let others = pairs.iter().filter(|(name, _)| !is_plain(name));
    let (stated, selectors): (Vec<_>, Vec<_>) = others.partition(|(name, _)| name == "x-id");
    let named = |selector| operation(call.method.as_str(), selector, request);
    let found = match selectors[..] {
        [] => named(""),
        // Without an id, a server might delete the object in place of the upload.
        [(name, value)] if name == "uploadId" && value.is_empty() => None,
        [(name, _)] => named(name),
        [(one, _), (other, _), ..] if named(one).and(named(other)).is_some() => {
            return Err(in_two_ways(&format!("?{one}"), &format!("?{other}")));
        }
        // A server may ignore the one that is not known, and this is denied by name.
        _ => {
            selectors.iter().filter(|(name, _)| name == "session").find_map(|(name, _)| named(name))
        }
    };
    if found.as_ref().is_some_and(|own| stated.iter().any(|(_, name)| name != own)) {
        return Err(in_two_ways("its method and path", "x-id"));
    }
    // With this, some servers unpack an archive over other keys.
    let unpacks = call
        .headers
        .keys()
        .any(|name| name.as_str().starts_with("x-amz-meta-snowball-auto-extract"));
    request.operation = found.filter(|_| !unpacks).unwrap_or_default().into();
    Ok(())
}

fn is_bucket(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|c| c.is_ascii_alphanumeric() || b".-_".contains(&c))
}

fn decoded_key(key: &str) -> Result<String, String> {
    let key = percent_decode_str(key).decode_utf8().map_err(|_| "The key is not UTF-8.")?;
    match key.starts_with('/') {
        true => Err("The key starts with a slash, which some servers drop.".into()),
        false => Ok(key.into()),
    }
}

/// The bucket and the key of a copy. An access point's ARN gives its start, which is no bucket's name.
fn source(call: &HttpCall) -> Result<Option<(String, String)>, String> {
    let source = match Vec::from_iter(call.headers.get_all("x-amz-copy-source")).as_slice() {
        [] => return Ok(None),
        [one] => one.to_str().unwrap_or_default().split('?').next().unwrap_or_default(),
        _ => "",
    };
    let source = source.strip_prefix('/').unwrap_or(source);
    format!("/{source}")
        .parse::<Path>()
        .map_err(|why| format!("x-amz-copy-source is refused: {why}."))?;
    match decoded_key(source)?.split_once('/') {
        Some((bucket, key)) if !key.starts_with('/') => Ok(Some((bucket.into(), key.into()))),
        _ => Err("x-amz-copy-source is not a bucket and a key.".into()),
    }
}

fn operation(method: &str, selector: &str, request: &Request) -> Option<Cow<'static, str>> {
    let copies = request.source_bucket.is_some();
    let (has_bucket, has_key) = (request.bucket.is_some(), request.key.is_some());
    let name = match (has_key, method, selector) {
        (_, "GET", "") if !has_bucket => "ListBuckets",
        _ if !has_bucket => return None,
        (false, "GET", "") => "ListObjects",
        (false, "GET", "list-type") => "ListObjectsV2",
        (false, "GET", "versions") => "ListObjectVersions",
        (false, "GET", "uploads") => "ListMultipartUploads",
        (false, "GET", "session") => "CreateSession",
        (false, "HEAD", "") => "HeadBucket",
        (false, "PUT", "") => "CreateBucket",
        (false, "POST", "delete") => "DeleteObjects",
        (false, "DELETE", "") => "DeleteBucket",
        (false, "DELETE", "lifecycle") => "DeleteBucketLifecycle",
        (true, "GET", "") => "GetObject",
        (true, "GET", "uploadId") => "ListParts",
        (true, "HEAD", "") => "HeadObject",
        (true, "PUT", "") if copies => "CopyObject",
        (true, "PUT", "") => "PutObject",
        (true, "PUT", "uploadId") if copies => "UploadPartCopy",
        (true, "PUT", "uploadId") => "UploadPart",
        (true, "POST", "uploads") => "CreateMultipartUpload",
        (true, "POST", "uploadId") => "CompleteMultipartUpload",
        (true, "POST", "restore") => "RestoreObject",
        (true, "DELETE", "") => "DeleteObject",
        (true, "DELETE", "uploadId") => "AbortMultipartUpload",
        _ => {
            let settings = if has_key { &OBJECT_SETTINGS[..] } else { &BUCKET_SETTINGS };
            let (_, setting) = settings.iter().find(|(own, _)| *own == selector)?;
            let verb =
                ["Get", "Put", "Delete"].into_iter().find(|it| it.eq_ignore_ascii_case(method))?;
            return Some(format!("{verb}{setting}").into());
        }
    };
    Some(name.into())
}
