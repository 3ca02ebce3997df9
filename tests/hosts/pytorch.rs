use crate::support::*;

#[test]
#[ignore = "needs root and PyTorch; tests/run --full runs it"]
fn training_on_two_hosts_lowers_the_loss_and_brings_back_a_checkpoint() {
    let cluster = Builder::on_hosts().start(2);
    let (job, prep) = (
        in_project("examples/pytorch/job.yaml"),
        format!("--prep=export PATH={}/bin:$PATH", part("pytorch")),
    );
    for (id, flags) in [("1", &[][..]), ("2", &["--command=torchrun train.py"])] {
        let log = cluster.ranq(&[&["run", &job, &prep], flags].concat()).ok();
        let numbers_after = |marker| {
            log.lines()
                .filter_map(|line| line.split_once(marker)?.1.parse().ok())
                .collect::<Vec<f64>>()
        };
        let (losses, weights) = (numbers_after(" loss "), numbers_after(" sum to "));
        assert!(losses.len() == 5 && losses[4] < losses[0] / 10.0, "{log}");
        assert!(weights.len() == 2 && weights[0] == weights[1], "{log}");
        assert_has(&log, "rank 1 of 2 on n1");

        cluster.ranq(&["get", id]).ok();
        let load = format!(
            "import torch; print(sum(t.sum().item() for t in torch.load('ranq-out/{id}/checkpoint.pt').values()))"
        );
        let saved = Started::new(cluster.command(part("pytorch/bin/python")).args(["-c", &load]))
            .finish()
            .ok();
        assert!((saved.trim().parse::<f64>().unwrap() - weights[0]).abs() < 0.001);
    }
}

#[test]
#[ignore = "needs root and PyTorch; tests/run --full runs it"]
fn a_data_loaders_workers_share_memory_in_the_jobs_own_view() {
    let cluster = Builder::on_hosts().start(1);
    cluster.on_host(0, "chmod 700 /dev/shm");
    let program = "import torch\n\
        for strategy in 'file_descriptor', 'file_system':\n\
        \ttorch.multiprocessing.set_sharing_strategy(strategy)\n\
        \tbatches = list(torch.utils.data.DataLoader(torch.ones(64, 9), batch_size=8, num_workers=2))\n\
        \tprint(all(it.is_shared() for it in batches), int(sum(batches).sum()))";
    let ran = cluster.ranq(&["run", "--", &part("pytorch/bin/python"), "-c", program]);
    assert_eq!(ran.exits(0).stdout, "True 576\n".repeat(2));
}
