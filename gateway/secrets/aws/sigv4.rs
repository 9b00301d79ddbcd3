//! Signature Version 4.

use std::time::SystemTime;

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{
    PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings,
    UriPathNormalizationMode, sign,
};
use aws_sigv4::sign::v4::SigningParams;
use http::{HeaderMap, HeaderValue};

use crate::base::heavy;
use crate::model::call::aws::CONTENT_HASH;

pub struct Unsigned<'a> {
    pub method: &'a str,
    pub url: &'a str,
    /// `None` if it streams, in which case a header says what to sign for it.
    pub body: Option<&'a [u8]>,
    pub region: &'a str,
    pub service: &'a str,
}

impl Unsigned<'_> {
    pub fn sign(&self, keys: &Credentials, headers: &mut HeaderMap) -> Result<(), String> {
        let added =
            heavy::off_worker(self.body.map_or(0, <[u8]>::len), || self.signature(keys, headers));
        for (name, value) in added.map_err(|error| format!("cannot sign: {error}"))? {
            headers.insert(name, value);
        }
        Ok(())
    }

    fn signature(
        &self,
        keys: &Credentials,
        headers: &HeaderMap,
    ) -> Result<Vec<(&'static str, HeaderValue)>, Box<dyn std::error::Error>> {
        let mut settings = SigningSettings::default();
        if self.service == "s3" {
            settings.percent_encoding_mode = PercentEncodingMode::Single;
            settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
            settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        }
        let body = match headers.get(CONTENT_HASH) {
            Some(stated) => SignableBody::Precomputed(stated.to_str()?.into()),
            None => SignableBody::Bytes(self.body.ok_or("the body was not read")?),
        };
        // Framing may yet change on the way, so only what AWS demands is signed.
        let demanded = headers.iter().filter(|(name, _)| {
            name.as_str().starts_with("x-amz-")
                || ["content-type", "content-md5"].contains(&name.as_str())
        });
        let demanded =
            demanded.map(|(name, value)| Ok((name.as_str(), str::from_utf8(value.as_bytes())?)));
        let demanded = demanded.collect::<Result<Vec<_>, std::str::Utf8Error>>()?;
        let identity = keys.clone().into();
        let params =
            SigningParams::builder().identity(&identity).region(self.region).name(self.service);
        let params = params.time(SystemTime::now()).settings(settings).build()?.into();
        let request = SignableRequest::new(self.method, self.url, demanded.into_iter(), body)?;
        let (added, _) = sign(request, &params)?.into_parts().0.into_parts();
        let each = added.iter().map(|header| {
            let mut value = HeaderValue::from_str(header.value())?;
            value.set_sensitive(true);
            Ok((header.name(), value))
        });
        each.collect()
    }
}
