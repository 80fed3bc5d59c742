// For the front page's examples: settings on a scripted model, a project, and what must outlive them.
|replies: Vec<sandlease::testing::Reply>| {
    let (state, project) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let model = sandlease::testing::ScriptedModel::start(replies).unwrap();
    let mut config = sandlease::Config::default().with_home(state.path());
    config.claude = Some(std::fs::canonicalize(".tools/claude/node_modules/.bin/claude").unwrap());
    config.credential = Some(sandlease::runner::Credential::ApiKey("dummy".into()));
    config.base_url = Some(model.url());
    (config, project, (state, model))
}
