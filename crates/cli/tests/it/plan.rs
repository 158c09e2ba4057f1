use crate::{Sandbox, number};

#[test]
fn a_config_alone_gives_the_folders_plan_and_the_components_sum_to_the_peak() {
    let sandbox = Sandbox::new();
    let (folder, config) =
        (sandbox.json("plan model --budget 1GiB"), sandbox.json("plan model/config.json --budget 1GiB"));
    assert_eq!((&folder["components"], &folder["verdict"]), (&config["components"], &"fits".into()));
    assert_eq!(
        folder["components"].as_object().unwrap().values().map(number).sum::<f64>(),
        number(&folder["peak_bytes"])
    );
    assert_eq!(folder["ceiling"]["bytes"], 1 << 30);
    assert!(sandbox.run("plan model").stdout.contains("Verdict    fits"));
}

#[test]
fn a_job_that_does_not_fit_exits_3_and_each_remedy_gives_its_stated_peak() {
    let (sandbox, job) = (Sandbox::new(), "plan model --seq-len 20000 --budget 150MB --json");
    let plan: serde_json::Value = serde_json::from_str(&sandbox.fails(job, 3, &["150.0 MB"]).stdout).unwrap();
    assert_eq!(plan["verdict"], "wont_fit");
    let remedies = plan["remedies"].as_array().unwrap();
    assert!(remedies.len() > 3);
    for remedy in remedies {
        let again = sandbox.run(&format!("{job} {}", remedy["flags"].as_str().unwrap()));
        assert_eq!(
            serde_json::from_str::<serde_json::Value>(&again.stdout).unwrap()["peak_bytes"],
            remedy["peak_bytes"]
        );
    }
}

#[test]
fn bad_usage_exits_2() {
    let sandbox = Sandbox::new();
    sandbox.fails("plan model --targets q_proj,v_porj", 2, &["v_porj", "v_proj"]);
    sandbox.fails("plan model --budget lots", 2, &["--budget", "4GB"]);
    sandbox.fails("plan model --method lora --quant nf4", 2, &["--quant"]);
    sandbox.fails("train model --data chats.jsonl --out out --lr -1", 2, &["--lr"]);
    sandbox.fails("train model --data chats.jsonl --out out --steps 0", 2, &["--steps"]);
    sandbox.fails("eval model --data chats.jsonl --block-size 32", 2, &["--block-size", "--quant"]);
}
