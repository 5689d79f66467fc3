//! object_store's real clients, in the library and in the shell, against servers on loopback.
//!
//! Each client has keys or signs nothing, so none asks any other address.

use std::sync::Arc;
use std::time::Duration;

use datafusion::physical_plan::collect;
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder};
use object_store::http::HttpBuilder;
use object_store::{
    ClientOptions, ObjectStore, ObjectStoreExt, RetryConfig, StaticCredentialProvider,
};

use super::server::{Fault, Server};
use super::*;
use crate::sql::shell::{binary, outcome};

on_both_sides!(
    http_gcs_and_azure_are_read_one_version_at_a_time,
    an_answer_that_breaks_off_is_resumed_or_named,
    #[ignore = "needs S3_TEST_ENDPOINT, which tests/s3-server sets"]
    s3_is_read_one_version_at_a_time,
);

const SQL: &str = "select sum(a) from t";

fn client_options() -> ClientOptions {
    ClientOptions::new().with_allow_http(true)
}

/// Reads the table at `location`, whose one file `put` writes, before and after it is replaced.
async fn assert_reads_versions(
    ctx: &SessionContext,
    kind: Kind,
    location: &str,
    put: impl AsyncFn(Vec<u8>),
) {
    put(kind.constant(1, 25_000).await).await;
    kind.create(ctx, location).await;
    assert_eq!(answer(ctx, SQL).await, "25000");
    put(kind.constant(2, 25_000).await).await;
    let planned = ctx.sql(SQL).await.unwrap().create_physical_plan().await;
    put(kind.constant(3, 25_000).await).await;
    let error = collect(planned.unwrap(), ctx.task_ctx()).await.unwrap_err();
    assert_mentions(&error.to_string(), &["changed during the query"]);
    assert_eq!(answer(ctx, SQL).await, "75000");
    run(ctx, "drop table t").await;
}

async fn http_gcs_and_azure_are_read_one_version_at_a_time(side: Side) {
    let (server, ctx) = (Server::start(), side.session());
    let url = server.url.as_str();
    let http = HttpBuilder::new().with_url(url);
    let token = GcpCredential {
        bearer: "token".into(),
    };
    let gcs = GoogleCloudStorageBuilder::new()
        .with_bucket_name("bucket")
        .with_base_url(url)
        .with_credentials(Arc::new(StaticCredentialProvider::new(token)));
    let azure = MicrosoftAzureBuilder::new()
        .with_account("account")
        .with_container_name("bucket")
        .with_endpoint(url.into())
        .with_access_key("a2V5");
    let stores: [(&str, Arc<dyn ObjectStore>); 3] = [
        (
            url,
            Arc::new(http.with_client_options(client_options()).build().unwrap()),
        ),
        (
            "gs://bucket",
            Arc::new(gcs.with_client_options(client_options()).build().unwrap()),
        ),
        (
            "az://bucket",
            Arc::new(azure.with_client_options(client_options()).build().unwrap()),
        ),
    ];
    for (kind, (root, store)) in itertools::iproduct!(KINDS, stores) {
        ctx.register_object_store(&root.parse().unwrap(), store);
        let path = format!("bucket/{kind:?}/{}", kind.name(0));
        let location = match root == url {
            true => format!("{url}/{path}"),
            false => format!("{root}/{kind:?}/"),
        };
        assert_reads_versions(&ctx, *kind, &location, async |it| server.put(&path, it)).await;
    }
}

async fn an_answer_that_breaks_off_is_resumed_or_named(side: Side) {
    let (server, ctx) = (Server::start(), uncached(side.session()).await);
    let connect = |timeout| {
        let store = HttpBuilder::new()
            .with_url(&server.url)
            .with_client_options(client_options().with_timeout(timeout))
            .with_retry(RetryConfig {
                max_retries: 1,
                ..RetryConfig::default()
            });
        ctx.register_object_store(
            &server.url.parse().unwrap(),
            Arc::new(store.build().unwrap()),
        );
    };
    let patient = Duration::from_secs(60);
    connect(patient);
    server.put("0.parquet", Kind::Parquet.constant(1, 5000).await);
    create_table(&ctx, &format!("{}/0.parquet", server.url))
        .await
        .unwrap();
    server.spoil(Fault::Closes, 1);
    assert_eq!(answer(&ctx, SQL).await, "5000");
    for (fault, timeout) in [
        (Fault::Closes, patient),
        (Fault::Stalls, Duration::from_secs(2)),
    ] {
        connect(timeout);
        server.spoil(fault, 100);
        assert_mentions(&error(&ctx, SQL).await, &["0.parquet", "HTTP error"]);
        connect(patient);
        server.spoil(fault, 0);
        assert_eq!(answer(&ctx, SQL).await, "5000");
    }
}

/// The shell's output, with no setting of this machine's cloud accounts.
fn shell(variables: &[(&str, &str)], statements: &[&str]) -> String {
    let mut shell = crate::gpu::command(binary());
    let is_account = |name: &str| {
        ["AWS_", "AZURE_", "GOOGLE_"]
            .iter()
            .any(|it| name.starts_with(it))
    };
    for (name, _) in std::env::vars().filter(|(name, _)| is_account(name)) {
        shell.env_remove(name);
    }
    shell.envs(variables.iter().copied());
    let arguments = [
        &["-q", "--format", "csv", "-c", "set gpu.mode = force"],
        statements,
    ]
    .concat();
    let (status, out, err) = outcome(shell, &arguments, "");
    assert_eq!(status, 0, "{err}");
    out.lines().skip(1).step_by(2).collect::<Vec<_>>().join(";")
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn the_shell_reads_http_gcs_and_azure() {
    let server = Server::start();
    let url = server.url.as_str();
    server.put("one/t/0.parquet", Kind::Parquet.constant(1, 10).await);
    server.put("two/t/0.parquet", Kind::Parquet.constant(2, 10).await);
    let variables = [
        ("GOOGLE_BASE_URL", url),
        ("GOOGLE_ALLOW_HTTP", "true"),
        ("GOOGLE_SKIP_SIGNATURE", "true"),
        ("AZURE_STORAGE_ENDPOINT", url),
        ("AZURE_ALLOW_HTTP", "true"),
        ("AZURE_STORAGE_ACCOUNT_NAME", "account"),
        ("AZURE_STORAGE_ACCOUNT_KEY", "a2V5"),
    ];
    let locations = [
        &format!("{url}/one/t/0.parquet"),
        "gs://one/t/",
        "az://one/t/",
        "abfss://one@account.dfs.core.windows.net/t/",
        "abfss://two@account.dfs.core.windows.net/t/",
    ];
    let queries = locations.map(|location| format!("select sum(a) from '{location}'"));
    let sums = shell(&variables, &queries.each_ref().map(String::as_str));
    assert_eq!(sums, "10;10;10;10;20");

    let create = format!(
        "create external table t stored as parquet location 'az://two/t/' options (
           'azure.account_name' 'account', 'azure.account_key' 'a2V5',
           'azure.endpoint' '{url}', 'azure.allow_http' 'true')"
    );
    assert_eq!(shell(&[], &[&create, SQL]), "20");
}

/// The server's address. Its keys and bucket are those in tests/s3-server.
fn s3_endpoint() -> String {
    let endpoint = std::env::var("S3_TEST_ENDPOINT").expect("run this under tests/s3-server");
    assert!(endpoint.starts_with("http://127.0.0.1:"), "{endpoint}");
    endpoint
}

async fn s3_is_read_one_version_at_a_time(side: Side) {
    let store = AmazonS3Builder::new()
        .with_endpoint(s3_endpoint())
        .with_region("us-east-1")
        .with_bucket_name("bucket")
        .with_access_key_id("test")
        .with_secret_access_key("secret")
        .with_allow_http(true);
    let (ctx, store) = (side.session(), Arc::new(store.build().unwrap()));
    ctx.register_object_store(&"s3://bucket".parse().unwrap(), store.clone());
    for kind in KINDS {
        let folder = format!("{side:?}/{kind:?}/");
        let path = format!("{folder}{}", kind.name(0));
        let put = async |bytes: Vec<u8>| {
            store
                .put(&path.as_str().into(), bytes.into())
                .await
                .unwrap();
        };
        for location in [&folder, &path] {
            assert_reads_versions(&ctx, *kind, &format!("s3://bucket/{location}"), put).await;
        }
    }
}

#[test]
#[ignore = "needs S3_TEST_ENDPOINT, which tests/s3-server sets"]
fn the_shell_writes_and_reads_s3_by_options_or_the_environment() {
    let endpoint = s3_endpoint();
    let options = format!(
        "options ('aws.endpoint' '{endpoint}', 'aws.allow_http' 'true', 'aws.region' 'us-east-1',
                  'aws.access_key_id' 'test', 'aws.secret_access_key' 'secret')"
    );
    // So many that they are uploaded in parts, which gives the file another kind of ETag.
    let rows = "select value a from range(1500000)";
    let plain = options.replace(
        '(',
        "('compression' 'uncompressed', 'dictionary_enabled' 'false', ",
    );
    let copy = format!("copy ({rows}) to 's3://bucket/shell/0.parquet' {plain}");
    let create = format!(
        "create external table t stored as parquet location 's3://bucket/shell/' {options}"
    );
    let sql = "select sum(a) from t where a < 1000";
    assert_eq!(shell(&[], &[&copy, &create, sql]), "1500000;499500");

    let variables = [
        ("AWS_ENDPOINT", endpoint.as_str()),
        ("AWS_ALLOW_HTTP", "true"),
        ("AWS_REGION", "us-east-1"),
        ("AWS_ACCESS_KEY_ID", "test"),
        ("AWS_SECRET_ACCESS_KEY", "secret"),
        ("AWS_EC2_METADATA_DISABLED", "true"),
    ];
    let sql = sql.replace("from t", "from 's3://bucket/shell/'");
    assert_eq!(shell(&variables, &[&sql]), "499500");
}
