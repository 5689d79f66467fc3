//! Connects the shell to S3 and Azure. datafusion-cli makes the other stores.
//!
//! It knows no Azure, and it asks AWS for a bucket's region even when the bucket is on another
//! server. It cannot be told to leave a scheme alone, so it is given stand-ins to work with.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::common::config::{ConfigEntry, ConfigExtension, ExtensionOptions};
use datafusion::common::{DataFusionError, Result, config_datafusion_err};
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::execution::object_store::{DefaultObjectStoreRegistry, ObjectStoreRegistry};
use datafusion::execution::{SessionState, TaskContext};
use datafusion::logical_expr::{DdlStatement, LogicalPlan};
use datafusion::prelude::{DataFrame, SessionContext};
use datafusion_cli::cli_context::CliSessionContext;
use datafusion_cli::object_storage::{AwsOptions, get_s3_object_store_builder};
use object_store::ObjectStore;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::memory::InMemory;
use parking_lot::Mutex;
use url::{Position, Url};

/// A statement's `OPTIONS`.
type Options = HashMap<String, String>;

/// What servers other than AWS take when they have no regions.
const DEFAULT_REGION: &str = "us-east-1";

fn is_azure(scheme: &str) -> bool {
    matches!(scheme, "az" | "azure" | "abfs" | "abfss" | "adl")
}

fn is_ours(url: &Url) -> bool {
    url.scheme() == "s3" || is_azure(url.scheme())
}

/// The shell's object stores.
#[derive(Debug, Default)]
pub struct Stores {
    /// DataFusion would take `abfss://a@host` and `abfss://b@host` for one store.
    ours: Mutex<HashMap<String, Arc<dyn ObjectStore>>>,
    others: DefaultObjectStoreRegistry,
}

impl Stores {
    /// Connects by the environment, unless a statement has given options for `url`'s store.
    pub async fn connect_once(&self, url: &Url) -> Result<()> {
        if !self.ours.lock().contains_key(&url[..Position::BeforePath]) {
            self.connect(url, &Options::new(), false).await?;
        }
        Ok(())
    }

    async fn connect(&self, url: &Url, options: &Options, asks_for_region: bool) -> Result<()> {
        let store: Arc<dyn ObjectStore> = if url.scheme() == "s3" {
            let options = aws_options(options)?;
            let builder = get_s3_object_store_builder(url, &options, asks_for_region).await?;
            Arc::new(builder.build()?)
        } else if is_azure(url.scheme()) {
            let mut builder = MicrosoftAzureBuilder::from_env().with_url(url.as_str());
            for (key, value) in options.iter().filter(|(key, _)| key.starts_with("azure.")) {
                builder = builder.with_config(azure_key(key)?, value);
            }
            Arc::new(builder.build()?)
        } else {
            return Ok(());
        };
        let key = url[..Position::BeforePath].to_owned();
        self.ours.lock().insert(key, store);
        Ok(())
    }
}

impl ObjectStoreRegistry for Stores {
    fn register_store(
        &self,
        url: &Url,
        store: Arc<dyn ObjectStore>,
    ) -> Option<Arc<dyn ObjectStore>> {
        (!is_ours(url)).then(|| self.others.register_store(url, store))?
    }

    fn get_store(&self, url: &Url) -> Result<Arc<dyn ObjectStore>> {
        if !is_ours(url) {
            return self.others.get_store(url);
        }
        let connected = self.ours.lock().get(&url[..Position::BeforePath]).cloned();
        // datafusion-cli looks for a statement's store before the statement has connected.
        Ok(connected.unwrap_or_else(|| Arc::new(InMemory::new())))
    }
}

fn from_environment(key: AmazonS3ConfigKey) -> Option<String> {
    AmazonS3Builder::from_env().get_config_value(&key)
}

fn is_on_aws(options: &AwsOptions) -> bool {
    let endpoints = [AmazonS3ConfigKey::Endpoint, AmazonS3ConfigKey::S3Endpoint];
    options.endpoint.is_none() && endpoints.map(from_environment) == [None, None]
}

fn aws_options(options: &Options) -> Result<AwsOptions> {
    let mut aws = AwsOptions::default();
    for (key, value) in options.iter().filter(|(key, _)| key.starts_with("aws.")) {
        aws.set(key, value)?;
    }
    if aws.region.is_none() && !is_on_aws(&aws) {
        let region = from_environment(AmazonS3ConfigKey::Region);
        aws.region = region.or(Some(DEFAULT_REGION.into()));
    }
    Ok(aws)
}

fn azure_key(key: &str) -> Result<AzureConfigKey> {
    let parsed = key.trim_start_matches("azure.").parse();
    parsed.map_err(|_| config_datafusion_err!("there is no option {key}"))
}

/// Lets `azure.*` through DataFusion's check of a statement's options.
#[derive(Clone, Debug)]
struct AzureOptions;

impl ConfigExtension for AzureOptions {
    const PREFIX: &'static str = "azure";
}

impl ExtensionOptions for AzureOptions {
    fn as_any(&self) -> &dyn std::any::Any {
        self
    }

    fn as_any_mut(&mut self) -> &mut dyn std::any::Any {
        self
    }

    fn cloned(&self) -> Box<dyn ExtensionOptions> {
        Box::new(Self)
    }

    fn set(&mut self, key: &str, _: &str) -> Result<()> {
        azure_key(key).map(drop)
    }

    fn entries(&self) -> Vec<ConfigEntry> {
        Vec::new()
    }
}

/// A session that connects to the stores that each statement names.
pub struct Shell {
    pub ctx: SessionContext,
    pub stores: Arc<Stores>,
}

impl Shell {
    async fn connect_and_execute(
        &self,
        plan: &LogicalPlan,
        asks_for_region: bool,
    ) -> Result<DataFrame> {
        if let Some((locations, options)) = locations(plan) {
            for location in locations {
                let url = ListingTableUrl::parse(location)?;
                (self.stores.connect(url.as_ref(), options, asks_for_region)).await?;
            }
        }
        self.ctx.execute_logical_plan(plan.clone()).await
    }
}

fn locations(plan: &LogicalPlan) -> Option<(&[String], &Options)> {
    match plan {
        LogicalPlan::Ddl(DdlStatement::CreateExternalTable(table)) => {
            Some((&table.locations, &table.options))
        }
        LogicalPlan::Copy(copy) => Some((std::slice::from_ref(&copy.output_url), &copy.options)),
        _ => None,
    }
}

fn is_from_s3(error: &DataFusionError) -> bool {
    matches!(error, DataFusionError::ObjectStore(error)
        if matches!(**error, object_store::Error::Generic { store: "S3", .. }))
}

#[async_trait]
impl CliSessionContext for Shell {
    async fn execute_logical_plan(&self, plan: LogicalPlan) -> Result<DataFrame> {
        let mut frame = self.connect_and_execute(&plan, false).await;
        // AWS refuses a request that names another region than its bucket's.
        if frame.as_ref().is_err_and(is_from_s3)
            && let Some((_, options)) = locations(&plan)
            && is_on_aws(&aws_options(options)?)
        {
            frame = self.connect_and_execute(&plan, true).await;
        }
        // In any other form, datafusion-cli does not ask AWS about the error.
        frame.map_err(|error| match is_from_s3(&error) {
            true => DataFusionError::Shared(Arc::new(error)),
            false => error,
        })
    }

    fn register_table_options_extension_from_scheme(&self, scheme: &str) {
        match scheme {
            // With keys and a region, it asks nobody for them.
            "s3" => self.ctx.register_table_options_extension(AwsOptions {
                access_key_id: Some(String::new()),
                secret_access_key: Some(String::new()),
                region: Some(DEFAULT_REGION.into()),
                ..AwsOptions::default()
            }),
            _ if is_azure(scheme) => self.ctx.register_table_options_extension(AzureOptions),
            _ => (self.ctx).register_table_options_extension_from_scheme(scheme),
        }
    }

    fn task_ctx(&self) -> Arc<TaskContext> {
        self.ctx.task_ctx()
    }

    fn session_state(&self) -> SessionState {
        self.ctx.state()
    }

    fn register_object_store(
        &self,
        url: &Url,
        store: Arc<dyn ObjectStore>,
    ) -> Option<Arc<dyn ObjectStore>> {
        self.ctx.register_object_store(url, store)
    }
}
