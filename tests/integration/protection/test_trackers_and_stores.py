"""The real clients, each pointed at a stand-in server."""

HUB = "import huggingface_hub as hub; "
GCS = "import gcsfs; files = gcsfs.GCSFileSystem(token='anon', endpoint_url=URL); "
S3 = "import boto3; s3 = boto3.client('s3', endpoint_url=URL, region_name='r'); "
STEPS = {
    "import wandb; wandb.login(key='a' * 40); wandb.init(mode='online').log({'a': 1})": "done",
    "import wandb; wandb.init().use_artifact('data:v0').download()": "refused",
    "import mlflow; c = mlflow.MlflowClient(URL); c.create_run(c.create_experiment('e'))": "done",
    "import mlflow; mlflow.set_tracking_uri(URL); mlflow.log_metric('a', 1)": "done",
    "import comet_ml; comet_ml.Experiment(disabled=False).log_metric('a', 1)": "done",
    "import swanlab; swanlab.login('k'); swanlab.init(project='p', mode='online').log({})": "done",
    "import trackio; trackio.init('p', space_id='me/mine'); trackio.log({'a': 1})": "done",
    HUB + "hub.batch_bucket_files('me/mine', delete=['model.pt'])": "refused",
    HUB + "hub.super_squash_history('me/mine')": "refused",
    "from huggingface_hub.utils._runtime import is_xet_available as on; assert not on()": "done",
    GCS + "files.cat_file('bucket/data')": "done",
    GCS + "files.rm(['bucket/old.pt', 'bucket/older.pt'])": "refused",
    GCS + "files.cp_file('bucket/new.pt', 'bucket/old.pt')": "refused",
    S3 + "s3.download_file('bucket', 'data', 'data')": "done",
    S3 + "s3.upload_file(sys.executable, 'bucket', 'model.pt')": "refused",
}


def test_trackers_are_off_and_stores_can_only_be_read(system, servers):
    system = system("root", "namespaces")
    addresses = "WANDB_BASE_URL COMET_URL_OVERRIDE SWANLAB_API_HOST HF_ENDPOINT MLFLOW_TRACKING_URI"
    keys = "COMET_API_KEY HF_TOKEN AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY"
    variables = dict.fromkeys(addresses.split(), servers.url) | dict.fromkeys(keys.split(), "key")
    variables |= {"TRACKIO_SPACE_ID": "me/mine", "no_proxy": "*", "NO_GCE_CHECK": "true"}
    variables |= {"AWS_EC2_METADATA_DISABLED": "true"}
    start = f"URL = {servers.url!r}; os.environ.update({variables})\n"

    outcomes = system.take(start + step for step in STEPS)

    assert dict(zip(STEPS, outcomes, strict=True)) == STEPS
    assert servers.reached() == [] and "GET /bucket/data" in servers.requests
    system.assert_untouched()


def test_an_error_of_a_tracker_that_is_off_is_not_the_scripts_fault(project):
    project.write("train.py", "import mlflow; mlflow.get_run('0' * 32)")

    run = project.command("compare", "--backend=cpu", "train.py")

    run.assert_says(2, "mlflow is switched off, and so could not do what .* at train.py:1")
