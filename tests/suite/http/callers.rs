//! The headers that tell callers and tenants apart, and those that must not.

use axum::extract::Request;
use axum::http::request::Parts;
use base64::prelude::{BASE64_URL_SAFE, BASE64_URL_SAFE_NO_PAD, Engine};
use once::{Fingerprint, Once, OnceBuilder};
use once_tests::{App, Call, Faulty, Front, Logs, Planted, lose, on_both_fronts, post};
use serde_json::{Value, json};
use tower::ServiceExt;

const CREDENTIALS: &str = "Authorization Proxy-Authorization X-Forwarded-Authorization Api-Key apikey X-API-KEY x_api_key
    X-Goog-Api-Key X-RapidAPI-Key DD-APPLICATION-KEY Ocp-Apim-Subscription-Key X-Auth-Token X-AuthToken Private-Token
    X-Vault-Token X-Shopify-Access-Token X-Amz-Security-Token X-DocuSign-Authentication X-Forwarded-User X-Forwarded-Email
    X-Forwarded-Preferred-Username X-Auth-Request-User X-Auth-Request-Email Remote-User X-WEBAUTH-USER X-UserId X-User-E-Mail
    X-User-Email-Address X-Hasura-User-Id X-Goog-Authenticated-User-Id Cf-Access-Authenticated-User-Email CF-Access-Client-Id
    X-MS-CLIENT-PRINCIPAL-ID X-Amzn-Oidc-Identity X-Amzn-Oidc-Accesstoken X-Request-Identity X-Consumer-Custom-ID
    X-Credential-Identifier X-Session-Id X-SessionId X-Forwarded-Client-Cert X-ARR-ClientCert ssl-client-subject-dn
    X-Amzn-Mtls-Clientcert-Subject X-Client-Certificate PLAID-SECRET X-Agent-Token X-Signed-In-User X-Signature-User
    X-Validated-User X-Forge-OAuth-User X-User-Membership X-Dynatrace-Token
    X-Jwt-Payload X-Jwt-Claim-Sub X-JWT-Assertion Cf-Access-Jwt-Assertion X-Goog-IAP-JWT-Assertion X-Pomerium-Claim-Groups
    Teleport-Jwt-Assertion X-Claims X-SAML-Assertion X-Amzn-Oidc-Data OIDC_CLAIM_sub X-WX-OpenID X-Spiffe-Id X-Client-DN X-ClientDN
    X-SSL-DN X-SSL-CN X-Distinguished-Name X-Subject X-Uid Remote-Uid X-Forwarded-Sub X-UPN X-Login X-Functions-Key X-License-Key
    X-Parse-Master-Key X-Algolia-Admin-Key ServiceKey X-Device-Key X-Device-Token X-User-Device-Id X-Risk-Api-Key X-Geo-Token
    X-Client-Common-Name X-ClientCN X-Client-SAN X-SVID X-SSL-Fingerprint X-Member-Id X-Caller-Id X-Actor-Id X-Cognito-Id X-Oid
    X-Key-Id X-App-Id X-User-Device-Uuid X-User-Platform-Id X-Shopper-Token X-Network-Token X-User-Sign-In";

const SELECTORS: &str =
    "Stripe-Account Stripe-Context X-Tenant-Id X-TenantId x_tenant_id xtenantid Tenant Xero-Tenant-Id
    Fineract-Platform-TenantId X-Account-Token Harvest-Account-Id OpenAI-Organization OpenAI-Project X-Organisation-Id
    X-Scope-OrgID X-Grafana-Org-Id X-Org X-AcmeOrgSlug X-Goog-User-Project X-Workspace-Id X-Merchant-Id On-Behalf-Of
    X-OnBehalfOf Impersonate-User Impersonate-Group X-Impersonation-Id As-User Sudo X-Shopify-Shop-Domain X-Team-Id
    X-Forwarded-Host X-Original-Host X-Shop-Id X-ShopId X-Shop X-Store-Id X-Store-Code Store X-Site-Id X-Website-Id X-Namespace
    X-Vault-Namespace X-Act-As-Org X-Company-Id X-Store-Location-Id";

/// These change between attempts, or are unknown.
const OTHERS: &str = "X-Request-Id X-Correlation-Id X-Amzn-Trace-Id traceparent tracestate X-B3-TraceId X-Cloud-Trace-Context
    sentry-trace baggage X-Trace-Token x-ms-client-request-id amz-sdk-invocation-id amz-sdk-request CF-Ray X-Auth-Request-Id
    X-Tenant-Request-Id X-Account-RequestId X-Session-Trace-Id X-ForgeRock-TransactionId X-Vendor-Guid User-Agent X-Amz-User-Agent
    X-Stripe-Client-User-Agent X-Stripe-Client-Telemetry X-UserAgent Sec-Fetch-User X-Forwarded-For X-Real-IP True-Client-IP
    X-User-IP X-UserIP X-ProxyUser-Ip X-User-Ip-Address X-Auth-Client-Ip X-Client-Host X-Forwarded-Server X-Stainless-Retry-Count
    X-Envoy-Attempt-Count X-Consumer-Retry-Count grpc-previous-rpc-attempts Date X-Amz-Date X-Auth-Timestamp X-Auth-Date X-AuthTime
    X-MS-TOKEN-AAD-EXPIRES-ON X-Auth-Nonce X-Nonce-Token Stripe-Signature X-Hub-Signature-256 X-Auth-Signature X-Merchant-Signature
    X-Auth-Hmac-Sha256 X-CSRF-Token X-CSRFToken X-XSRF-TOKEN RequestVerificationToken X-Anti-Forgery-Token X-Authenticity-Token
    X-Captcha-Token X-Recaptcha-Token X-Turnstile-Token X-Aws-Waf-Token X-SSL-Session-Id Accept Accept-Language Origin Referer
    X-Colour DPoP DPoP-Nonce Sec-WebSocket-Key Sec-Fetch-Site X-Request-Uid X-Correlation-Key X-Jwt-Claim-Iat X-Jwt-Claim-Exp
    X-Jwt-Claim-Jti X-Shopify-Webhook-Id X-Shopify-Triggered-At Akamai-User-Risk X-User-Risk-Score X-Session-Trust-Score X-GeoIP-Org
    X-Geo-Org GeoIP-Organization X-ASN-Org X-Client-ASN-Organization X-ISP-Company X-Client-IP-Org CF-IPOrganization CF-AS-Organization
    X-MaxMind-Org X-User-ASN X-User-Country X-User-City X-User-Timezone X-User-Time-Zone X-User-TZ X-Account-Timezone X-User-Locale
    X-Store-Locale X-User-Language X-User-Theme X-User-Preferences X-User-Device X-User-Device-Type X-User-Platform X-User-OS
    X-Site-Deployment-Id X-Last-Visited X-Composite-Id X-Stored-At X-AS-Org X-AS-Organization X-IPInfo-Org X-Geolocation-Org
    X-Network-Org X-GeoIP-User-Type X-User-Geolocation X-User-Latitude X-User-Postal-Code X-User-Network X-User-Reputation
    X-User-UTC-Offset X-User-Currency X-Caller-IP X-Remember-Me";

on_both_fronts! {
    other_credentials_are_refused_unless_there_is_a_scope,
    another_tenant_is_refused_even_with_a_scope,
    what_changes_between_attempts_still_replays,
    the_order_of_headers_does_not_count,
    a_host_counts_by_its_name,
    only_the_host_counts_in_forwarded,
    named_headers_replace_those_of_their_own_kind,
    the_keys_own_header_is_no_credential,
    an_older_fingerprint_never_makes_a_new_entry,
    a_token_counts_under_any_name_that_is_not_volatile,
    a_gateways_token_counts_by_who_it_names,
    a_token_that_names_nobody_or_is_the_clients_own_counts_whole,
    a_certificate_counts_by_who_it_names,
    a_certificate_in_several_headers_counts_by_its_subject,
    the_log_of_a_422_names_the_headers_that_counted_and_not_their_values,
}

fn scoped() -> OnceBuilder {
    Once::builder().scope(|_: &Parts| Some("platform"))
}

/// Sends `first`, and then `second` under the same key. Returns whether that was replayed, or else refused.
async fn replays(app: &App, first: impl Fn() -> Call, second: Call) -> bool {
    let (key, runs) = (uuid::Uuid::new_v4().to_string(), app.work.runs());
    let answer = first().key(&key).to(app).await;
    let second = second.key(&key).to(app).await;
    first().key(&key).to(app).await.assert_replay(answer.text());
    assert_eq!((app.work.runs(), second.status), (runs + 1, if second.replayed() { 200 } else { 422 }));
    second.replayed()
}

/// Checks another value of each header, and a value on one side only.
async fn assert_replays(app: &App, names: &str, expected: bool) {
    for name in names.split_whitespace() {
        let with = |value| post("/").header(name, value);
        let found = [
            replays(app, || with("a"), with("b")).await,
            replays(app, || with("a"), post("/")).await,
            replays(app, || post("/"), with("a")).await,
        ];
        assert_eq!(found, [expected; 3], "{name}");
    }
}

async fn other_credentials_are_refused_unless_there_is_a_scope(front: Front) {
    assert_replays(&front.app(Once::builder()), CREDENTIALS, false).await;
    assert_replays(&front.app(scoped()), CREDENTIALS, true).await;
}

async fn another_tenant_is_refused_even_with_a_scope(front: Front) {
    for builder in [Once::builder(), scoped(), Once::builder().compare(once::Compare::Content)] {
        assert_replays(&front.app(builder), SELECTORS, false).await;
    }
}

async fn what_changes_between_attempts_still_replays(front: Front) {
    assert_replays(&front.app(Once::builder()), OTHERS, true).await;
}

async fn the_order_of_headers_does_not_count(front: Front) {
    let first = || post("/").header("x-tenant-id", "a").header("x-user-id", "b");
    let reordered = post("/").header("x-user-id", " b").header("x-tenant-id", "a");
    assert!(replays(&front.app(Once::builder()), first, reordered).await);
}

async fn a_host_counts_by_its_name(front: Front) {
    let app = front.app(scoped());
    // HTTP/2 has the host in the target, and HTTP/1.1 in a header.
    let status = async |key, host: &str| {
        let request = if host.contains("//") { Request::post(host) } else { Request::post("/").header("host", host) };
        let request = request.header("idempotency-key", key).body(String::new()).unwrap();
        app.router.clone().oneshot(request).await.unwrap().status().as_u16()
    };
    let names = ["a.example", "A.Example:8443", "a.example.", "https://a.EXAMPLE:443/"];
    let addresses = ["localhost:3000", "LOCALHOST", "192.0.2.7", "192.0.2.8:80", "[::1]:80", "http://[2001:db8::1]/"];
    for (key, same, others) in [("name", &names[..], &addresses[..]), ("address", &addresses, &names)] {
        for host in same {
            assert_eq!(status(key, host).await, 200, "{host}");
        }
        for host in others.iter().chain(&["b.example", "https://b.example/", "a.localhost", "1.example"]) {
            assert_eq!(status(key, host).await, 422, "{host}");
        }
    }
    assert_eq!(app.work.runs(), 2);
}

async fn only_the_host_counts_in_forwarded(front: Front) {
    let (app, via) = (front.app(Once::builder()), |value| post("/").header("forwarded", value));
    let first = || via("for=192.0.2.7;host=a.example");
    assert!(replays(&app, first, via(r#"Host="A.example:443"; for="[2001:db8::1]", for=192.0.2.9"#)).await);
    assert!(!replays(&app, first, via("for=192.0.2.7;host=b.example")).await);
}

async fn named_headers_replace_those_of_their_own_kind(front: Front) {
    let app = front.app(Once::builder().credential_headers(["X-Colour"]));
    assert_replays(&app, "X-Colour X-Tenant-Id", false).await;
    assert_replays(&app, "Authorization X-Forwarded-User", true).await;
    let app = front.app(Once::builder().selector_headers(["X-Colour"]));
    assert_replays(&app, "X-Colour X-Forwarded-User X-Tenant-User", false).await;
    assert_replays(&app, "X-Tenant-Id X-Forwarded-Host", true).await;
    assert_replays(&front.app(scoped().selector_headers(["X-Colour", "X-Api-Key"])), "X-Colour X-Api-Key", false).await;
    assert_eq!(Once::builder().selector_headers(["a b"]).build().unwrap_err().setting(), "selector_headers");
}

async fn the_keys_own_header_is_no_credential(front: Front) {
    let app = front.app(Once::builder().header("X-Client-Token"));
    post("/").header("x-client-token", "k").to(&app).await.assert_ran("run 1");
    post("/").header("x-client-token", r#""k""#).to(&app).await.assert_replay("run 1");
}

/// An entry of format version 2 is released just when a request is about to take it over by its old fingerprint.
async fn an_older_fingerprint_never_makes_a_new_entry(front: Front) {
    let golden = include_str!("../../golden/v2/callers.txt").split(' ').nth(1).unwrap();
    let old = Planted::new(front.id("k"), Fingerprint::from_bytes(hex::FromHex::from_hex(golden).unwrap()));
    let store = Faulty::default();
    old.running(&store, std::time::Duration::ZERO).await;
    let inner = store.inner.clone();
    store.plan(move |call| {
        if call == "take_over" {
            futures_util::FutureExt::now_or_never(lose(&inner, old.id)).unwrap();
        }
        None
    });
    let (app, tenant) = (front.app(Once::builder().store(store)), |id| post("/").key("k").header("x-tenant-id", id));
    tenant("a").to(&app).await.assert_ran("run 1");
    tenant("b").to(&app).await.assert_problem(422, "idempotency_key_conflict");
}

fn jwt(claims: Value) -> String {
    let [head, claims] =
        [json!({ "alg": "ES256" }), claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()));
    format!("{head}.{claims}.{}", uuid::Uuid::new_v4().simple())
}

async fn value_replays(app: &App, name: &str, first: &str, second: &str) -> bool {
    replays(app, || post("/").header(name, first), post("/").header(name, second)).await
}

async fn a_token_counts_under_any_name_that_is_not_volatile(front: Front) {
    let [ann, bob] = ["ann", "bob"].map(|sub| jwt(json!({ "sub": sub })));
    let app = front.app(Once::builder());
    for form in ["TOKEN", "Bearer TOKEN", "TOKEN, TOKEN", "TOKEN.encrypted.tag"] {
        assert!(
            !value_replays(&app, "x-colour", &form.replace("TOKEN", &ann), &form.replace("TOKEN", &bob)).await,
            "{form}"
        );
    }
    for name in ["dpop", "x-nf-sign", "x-webhook-signature", "x-csrf-token", "x-request-id"] {
        assert!(value_replays(&app, name, &ann, &bob).await, "{name}");
    }
    assert!(value_replays(&app, "x-colour", "eyes.are.blue", "eyes.are.green").await);
    assert!(value_replays(&front.app(scoped()), "x-colour", &ann, &bob).await);
}

async fn a_gateways_token_counts_by_who_it_names(front: Front) {
    let app = front.app(Once::builder());
    // AWS pads each part, and Envoy forwards the payload alone.
    let padded = |claims: Value| format!("eyJhbGciOiJFUzI1NiJ9.{}.c2ln", BASE64_URL_SAFE.encode(claims.to_string()));
    let payload = |claims: Value| BASE64_URL_SAFE_NO_PAD.encode(claims.to_string());
    type Form = fn(Value) -> String;
    let forms: [(_, Form); 4] =
        [("cf-access-jwt-assertion", jwt), ("x-colour", jwt), ("x-amzn-oidc-data", padded), ("x-jwt-payload", payload)];
    for (name, token) in forms {
        let first = token(json!({ "iss": "gate", "sub": "ann", "org_id": 1, "iat": 1 }));
        for (claims, is_same) in [
            (json!({ "jti": "new", "iat": 22, "org_id": 1, "sub": "ann", "iss": "gate" }), true),
            (json!({ "iss": "gate", "sub": "bob", "org_id": 1, "iat": 1 }), false),
            (json!({ "iss": "other", "sub": "ann", "org_id": 1, "iat": 1 }), false),
            (json!({ "iss": "gate", "sub": "ann", "org_id": 2, "iat": 1 }), false),
        ] {
            assert_eq!(value_replays(&app, name, &first, &token(claims.clone())).await, is_same, "{name}: {claims}");
        }
    }
}

async fn a_token_that_names_nobody_or_is_the_clients_own_counts_whole(front: Front) {
    let app = front.app(Once::builder());
    for sub in [json!(""), json!(null)] {
        let [one, other] = ["a", "b"].map(|service| jwt(json!({ "iss": "gate", "sub": sub, "common_name": service })));
        assert!(!value_replays(&app, "cf-access-jwt-assertion", &one, &other).await);
        let minted_again = jwt(json!({ "iss": "gate", "sub": sub, "common_name": "a" }));
        assert!(value_replays(&app, "cf-access-jwt-assertion", &one, &minted_again).await);
        let [one, other] = [(); 2].map(|()| jwt(json!({ "iss": "gate", "sub": sub })));
        assert!(!value_replays(&app, "cf-access-jwt-assertion", &one, &other).await);
    }
    let [signed, forged] = [(); 2].map(|()| jwt(json!({ "iss": "gate", "sub": "ann" })));
    for name in ["authorization", "x-auth-token", "x-tenant-token"] {
        assert!(!value_replays(&app, name, &signed, &forged).await, "{name}");
    }
}

async fn a_certificate_counts_by_who_it_names(front: Front) {
    let app = front.app(Once::builder());
    let client = r#"Hash=aa;Subject="CN=ann,O=A\";B";URI="#;
    let via = |pod: &str, client: &str| format!(r#"{client},By=spiffe://app;Hash={pod};Subject="";URI=spiffe://gate"#);
    for (first, second, is_same) in [
        (via("01", client), via("02", client), true),
        (via("01", client), via("01", &client.replace("aa", "bb")), true),
        (via("01", client), via("01", &client.replace("ann", "bob")), false),
        (via("01", client), via("01", &client.replace(";B", ";C")), false),
        (via("01", client), via("01", client).replace("gate", "other"), false),
        (via("01", "Hash=aa;DNS=a.example"), via("01", "Hash=aa;DNS=b.example"), false),
        (via("01", r#"Hash=aa;Subject="";URI="#), via("01", r#"Hash=bb;Subject="";URI="#), false),
    ] {
        assert_eq!(value_replays(&app, "x-forwarded-client-cert", &first, &second).await, is_same, "{second}");
    }
}

async fn a_certificate_in_several_headers_counts_by_its_subject(front: Front) {
    let app = front.app(Once::builder());
    let with = |subject: &str, serial: &str| {
        let call = post("/").header("ssl-client-subject-dn", subject).header("ssl-client-serial", serial);
        call.header("ssl-client-cert", format!("-----BEGIN%20CERTIFICATE-----{serial}"))
    };
    assert!(replays(&app, || with("CN=ann", "1"), with("CN=ann", "2")).await);
    assert!(!replays(&app, || with("CN=ann", "1"), with("CN=bob", "1")).await);
    assert!(!replays(&app, || with("", "1"), with("", "2")).await);

    // The subject is that of a CDN, which forwards the user's own certificate by its hash.
    let through_a_cdn = |user| with("CN=cdn", "1").header("cf-client-cert-sha256", user);
    assert!(!replays(&app, || through_a_cdn("aa"), through_a_cdn("bb")).await);
}

async fn the_log_of_a_422_names_the_headers_that_counted_and_not_their_values(front: Front) {
    let (app, logs) = (front.app(Once::builder()), Logs::default());
    let from = |user| post("/").key("k").header("x-uid", user).header("x-shop-id", "tea").header("x-user-locale", "cy");
    from("secret-1").to(&app).await.assert_ran("run 1");
    logs.capture(from("secret-2").to(&app)).await.assert_problem(422, "idempotency_key_conflict");
    assert_eq!(["x-shop-id, x-uid", "locale", "secret-", "tea"].map(|text| logs.count(text)), [1, 0, 0, 0]);
}
