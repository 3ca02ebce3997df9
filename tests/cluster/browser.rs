//! The web page in headless Chromium.

use crate::support::{
    chromium::{BACKSPACE, Chromium},
    web::Dashboard,
    *,
};
use nix::sys::signal::Signal;
use serde_json::json;

const MARKUP: &str = "<script>alert(1)</script>";

/// A browser that is signed in as the admin, and shows this view.
fn open(cluster: &Cluster, view: &str) -> (Dashboard, Chromium) {
    let (dashboard, browser) = (Dashboard::start(cluster, ADMIN, &[]), Chromium::start());
    browser.set_width(1200);
    browser.go(&dashboard.link);
    show(&browser, view);
    (dashboard, browser)
}

fn show(browser: &Chromium, view: &str) {
    browser.run(&format!("location.hash = '#/{view}'"));
}

#[track_caller]
fn wait_jobs(browser: &Chromium, ids: impl IntoIterator<Item = u32>) {
    let ids = Vec::from_iter(ids.into_iter().map(|id| id.to_string()));
    wait_until(&format!("the jobs {ids:?}"), || browser.texts(".job small") == ids);
}

fn submit_many(cluster: &Cluster, count: usize, fields: &str) {
    let file =
        cluster.write("jobs.yaml", format!("- {{command: 'true', {fields}}}\n").repeat(count));
    cluster.ranq(&["submit", &file]).ok();
}

#[test]
#[ignore = "needs Chromium"]
fn one_browser_signs_in_and_follows_a_job_whose_text_stays_text() {
    let mut cluster = Cluster::new(1);
    let token = cluster.add_user("vision");
    let script = format!(
        r#"after() {{ until [ -e {} ]; do sleep .02; done; }}
        printf '\033[1mfirst\033[0m <img src=x onerror=alert(2)>\n10%%\r'
        after grow; printf '99%%\nsecond\n'
        after resume; echo third
        after end; echo '{MARKUP}' >$RANQ_OUTPUT/page.html; echo '<b>last words' >&2; exit 3"#,
        cluster.at("$1")
    );
    cluster.ranq_as("vision", &["submit", "--name", MARKUP, "--command", &script]).ok();
    let dashboard = Dashboard::start(&cluster, "vision", &["1"]);
    let browser = Chromium::start();
    browser.go(&format!("http://{}/", dashboard.address));
    browser.wait_text("pre", "ranq dashboard");
    browser.go(&dashboard.link);
    browser.wait_text("h1", MARKUP);

    let first = "first <img src=x onerror=alert(2)>";
    browser.wait_text(".log", &format!("{first}\n10%"));
    cluster.write("grow", "");
    browser.wait_text(".log", &format!("{first}\n99%\nsecond"));
    browser.wait_text(".plots", "Memory");
    assert_eq!(browser.complaints(), [""; 0]);

    cluster.stop_scheduler(Signal::SIGTERM);
    browser.wait_text("#notice", "Not updating");
    cluster.start_scheduler();
    cluster.write("resume", "");
    assert_eq!(browser.wait_text(".log", "third"), format!("{first}\n99%\nsecond\nthird"));

    cluster.write("end", "");
    browser.wait_text(".failure", "<b>last words");
    browser.wait_text(".legend", "collect");
    browser.click("page.html");
    assert_eq!(browser.wait_download("page.html"), format!("{MARKUP}\n"));
    let markup = "return document.querySelectorAll('main script, main img').length";
    assert_eq!(browser.run(markup), 0);
    let home = browser.run("return location.href");
    browser.click("Jobs");
    browser.wait_text("tbody .job", MARKUP);
    assert_eq!(browser.run(markup), 0);

    // What a web server on another port would be sent.
    browser.go(&format!("http://{}/", dashboard.address));
    assert_eq!(browser.command("GET", "cookie", json!({})), json!([]));
    let other = Chromium::start();
    other.go(&dashboard.link);
    other.wait_text("p", "has been used");
    other.go(home.as_str().unwrap());
    other.wait_text("pre", "ranq dashboard");

    browser.go(home.as_str().unwrap());
    browser.wait_text("h1", MARKUP);
    cluster.ranq(&["token", "revoke", &token]).ok();
    browser.wait_text("main", "The sign-in has ended");
}

#[test]
#[ignore = "needs Chromium"]
fn every_view_tells_why_and_fits_a_phone() {
    let devices = [Devices::new(4), Devices::new(4)];
    let cluster = Builder::default().devices(&devices).start(3);
    cluster.run("--name sweep --array 0-59", "echo task $RANQ_TASK_INDEX").ok();
    cluster.submit("--gpus 3", "exec sleep 600");
    let dashboard = Dashboard::start(&cluster, ADMIN, &[]);
    let browser = Chromium::start();
    browser.set_width(360);
    let fits = || {
        let spill =
            "const page = document.documentElement; return page.scrollWidth > page.clientWidth";
        assert_eq!(browser.run(spill), false);
    };
    browser.go(&dashboard.link);
    browser.wait_text(".nodes", "3/4 GPUs");
    browser.wait_text(".nodes", "0/8 CPUs");

    devices[1].set("error.2", 15);
    let reason = cluster.wait_node(1, "unhealthy")["reason"].as_str().unwrap().replace('`', "");
    cluster.ranq(&["node", "drain", "n2", "--reason", MARKUP]).ok();
    let waiting = cluster.submit("--name waiter --gpus 4", "true");
    let why = cluster.show(&waiting)["reason"].as_str().unwrap().replace('`', "");
    for text in [&reason, MARKUP, &why] {
        browser.wait_text("main", text);
    }
    let count = |cells| browser.run(&format!("return document.querySelectorAll('{cells}').length"));
    assert_eq!([".cells .used", ".cells .free", ".cells .faulty"].map(count), [3, 1, 1]);
    cluster.ranq(&["node", "drain", "n1"]).ok();
    let both = ["unhealthy", "drained", "ready", "drained"];
    wait_until("each drain beside its state", || browser.texts(".node .badge") == both);
    fits();

    for (link, place, text) in [
        ("waiter", ".callout", "Why it waits"),
        ("Overview", "h2", "Pools"),
        ("n1", ".lines", "GPU-1"),
        ("Events", "tbody", "job 3"),
        ("Jobs", "tbody", "sweep"),
        ("sweep", "tbody", "Task 49"),
        ("Next page", "tbody", "Task 59"),
        ("Task 57", ".log", "task 57"),
    ] {
        browser.click(link);
        browser.wait_text(place, text);
        fits();
    }
    assert_eq!(browser.complaints(), [""; 0]);
}

#[test]
#[ignore = "needs Chromium"]
fn a_long_log_that_is_opened_late_has_the_end_of_each_stream() {
    let cluster = Cluster::new(1);
    cluster.run("--ranks-per-node 2", "seq -f r$RANK-%g 2500").ok();
    let go_on = format!("until [ -e {} ]; do sleep .02; done", cluster.at("seen"));
    cluster.submit("", &format!("seq -f warning-%g 2500 >&2; {go_on}; echo result"));
    wait_until("the warnings", || cluster.ranq(&["logs", "2"]).stderr.contains("warning-2500"));
    cluster.write("seen", "");
    cluster.ranq(&["wait", "2"]).ok();
    cluster.run("--ranks-per-node 64", "seq -f r$RANK-%g 2500").ok();
    cluster.run("", "printf 'start%04995d\\nnext\\n' 0").ok();
    let (_dashboard, browser) = open(&cluster, "job?job=1");

    for rank in ["r0", "r1"] {
        browser.wait_text(".log", &format!("{rank}-2500"));
    }
    let lines = browser.texts(".log .stdout");
    for rank in ["r0-", "r1-"] {
        let numbers = lines.iter().filter_map(|line| line.split_once(rank)?.1.parse::<u32>().ok());
        assert!(numbers.eq(1501..=2500), "{rank}");
    }
    assert_eq!(
        browser.texts(".log .note"),
        ["0", "1"].map(|it| format!("{it}10.6 KiB of stdout not shown"))
    );
    browser.wait_text(".left-out", "21.3 KiB is not shown");

    show(&browser, "job?job=2");
    assert!(browser.wait_text(".log", "result").ends_with("warning-2500\nresult"));
    assert_eq!(browser.texts(".log .note"), ["5.8 KiB of stderr not shown"]);

    show(&browser, "job?job=3");
    wait_until("the end of every rank", || {
        let log = browser.texts(".log").concat();
        (0..64).all(|rank| log.contains(&format!("r{rank}-2500")))
    });
    assert_eq!(browser.texts(".log > .note").len(), 64);

    show(&browser, "job?job=4");
    let log = browser.wait_text(".log", "next");
    assert_eq!(log, format!("start{}… 1,000 more characters\nnext", "0".repeat(3995)));
    assert_eq!(browser.complaints(), [""; 0]);
}

#[test]
#[ignore = "needs Chromium"]
fn what_is_typed_at_a_persons_speed_is_what_is_searched_for() {
    let cluster = Cluster::new(2);
    cluster.add_user("ada");
    cluster.run("--name wide --ranks-per-node 48", "echo from-$RANK.").ok();
    cluster.ranq(&["node", "drain", "n1", "--reason", "unhealthy fan"]).ok();
    cluster.ranq_as("ada", &["run", "--name=train", "--", "false"]).exits(1);
    cluster.submit("--name train --gpus 1", "true");
    let (_dashboard, browser) = open(&cluster, "");
    browser.set_latency(150);
    let retype = |name: &str, text: &str, pause: u64| {
        browser.focus(&format!("[name={name}]"));
        browser.run("document.activeElement.select()");
        browser.type_keys(&format!("{BACKSPACE}{text}"), std::iter::repeat(pause));
        assert_eq!(browser.run("return document.activeElement.value"), text, "at {pause} ms");
    };

    for pause in [100, 270, 330, 400] {
        retype("find", "unhealthy", pause);
        wait_until("the one node", || browser.texts(".node b") == ["n1"]);
    }
    show(&browser, "job?job=1");
    for (rank, pause) in [("41", 300), ("23", 400), ("14", 100)] {
        retype("rank", rank, pause);
        wait_until(rank, || browser.texts(".log") == [format!("from-{rank}.")]);
    }
    retype("rank", "48", 100);
    let refusal = browser.wait_text(".log", "no rank");
    cluster.ranq(&["logs", "1", "--rank=48"]).fails(2, &refusal);

    show(&browser, "jobs");
    retype("name", "train", 300);
    wait_jobs(&browser, [3, 2]);
    retype("user", "ada", 300);
    wait_jobs(&browser, [2]);
    retype("user", "", 0);
    browser.focus("select");
    browser.type_keys("q", [0]);
    wait_jobs(&browser, [3]);
    // Half of a duration is refused, and the field must outlast that.
    retype("since", "2", 0);
    browser.wait_text(".warning", "since");
    browser.type_keys("d", [0]);
    wait_jobs(&browser, [3]);
    retype("pool", "other", 0);
    browser.wait_text(".empty", "No job matches");
    assert_eq!(browser.complaints(), [""; 0]);
}

#[test]
#[ignore = "needs Chromium"]
fn lists_put_what_runs_first_page_both_ways_and_keep_the_focus() {
    let cluster = Cluster::new(1);
    cluster.submit("--exclusive", "exec sleep 600");
    submit_many(&cluster, 12, "name: waits");
    let (_dashboard, browser) = open(&cluster, "");
    wait_jobs(&browser, 1..=10);
    browser.wait_text("main", "10 of 13");

    let focused = || browser.run("return document.activeElement.hash");
    browser.focus(".job[href$='=7']");
    cluster.ranq(&["priority", "7", "5"]).ok();
    wait_jobs(&browser, [1, 7, 2, 3, 4, 5, 6, 8, 9, 10]);
    assert_eq!(focused(), "#/job?job=7");
    show(&browser, "jobs");
    wait_jobs(&browser, (1..=13).rev());
    browser.focus(".job[href$='=12']");
    submit_many(&cluster, 1, "name: new");
    wait_jobs(&browser, (1..=14).rev());
    assert_eq!(focused(), "#/job?job=12");

    submit_many(&cluster, 146, "name: more");
    wait_jobs(&browser, (111..=160).rev());
    for (link, newest) in [("Next", 110), ("Next", 60), ("Previous", 110), ("Previous", 160)] {
        browser.click(&format!("{link} page"));
        wait_jobs(&browser, (newest - 49..=newest).rev());
        let top = browser.run("return document.querySelector('tbody').getBoundingClientRect().top");
        assert!((0.0..400.0).contains(&top.as_f64().unwrap()), "{top}");
    }
    assert_eq!(browser.texts(".pager a"), ["Next page"]);
    // The rig would cancel them one at a time.
    let ids = (1..=160).map(|id| id.to_string());
    Started::new(cluster.client(ADMIN, &["cancel"]).args(ids)).finish().ok();
    assert_eq!(browser.complaints(), [""; 0]);
}

#[test]
#[ignore = "needs Chromium"]
fn a_failure_a_task_and_an_attempt_each_show_their_own_facts() {
    let cluster = Cluster::new(1);
    cluster.run("", r"printf '1%%\r\033[31mbad\033(B\033[m input\r\n' >&2; exit 3").exits(3);
    cluster.run("--retries 1", "[ $RANQ_ATTEMPT = 2 ] || exit 7").ok();
    cluster.run("--sweep LR=3,1,2", r#"echo "{\"loss\": 0.$LR}" >$RANQ_OUTPUT/metrics.json"#).ok();
    let (_dashboard, browser) = open(&cluster, "job?job=1");
    assert_eq!(browser.wait_text(".failure pre", "input"), "bad input");

    show(&browser, "job?job=2");
    browser.wait_text(".facts", "Exit code\n0");
    browser.click("Attempt 1");
    browser.wait_text(".facts", "Exit code\n7");
    assert_eq!(browser.texts(".title .badge"), ["failed"]);
    browser.click("The job now");
    browser.wait_text(".title", "succeeded");

    show(&browser, "job?job=3");
    for order in [[1, 2, 0], [0, 2, 1], [0, 1, 2]] {
        browser.click("loss");
        let order = order.map(|task| format!("Task {task}"));
        wait_until("the order", || browser.texts("tbody a[href*=task]").starts_with(&order));
    }
    assert_has(&browser.texts("tbody tr")[0], "LR=3\t0.3");
    browser.click("Task 1");
    assert_has(browser.wait_text(".facts", "LR=1"), "loss=0.1");
    assert_eq!(browser.complaints(), [""; 0]);
}

#[test]
#[ignore = "needs Chromium"]
fn the_page_says_that_the_scheduler_is_frozen_and_recovers() {
    let cluster = Cluster::new(0);
    let (_dashboard, browser) = open(&cluster, "jobs");
    browser.wait_text(".live", "admin");
    cluster.scheduler().signal(Signal::SIGSTOP);
    // These words are the page's own. The connection's would come much later.
    browser.wait_text("#notice", "does not answer");
    assert_eq!(browser.texts(".live"), [""; 0]);
    cluster.scheduler().signal(Signal::SIGCONT);
    cluster.submit("", "true");
    wait_jobs(&browser, [1]);
    assert_eq!(browser.texts("#notice, .live"), ["admin", ""]);
}

#[test]
#[ignore = "needs Chromium"]
fn a_reload_during_an_outage_comes_back_to_its_view() {
    let mut cluster = Cluster::new(0);
    cluster.submit("--name kept", "true");
    let (_dashboard, browser) = open(&cluster, "job?job=1");
    let reload = || {
        browser.command("POST", "refresh", json!({}));
        browser.wait_text("h1", "The scheduler does not answer");
    };
    browser.wait_text("h1", "kept");
    cluster.scheduler().signal(Signal::SIGSTOP);
    reload();
    cluster.scheduler().signal(Signal::SIGCONT);
    browser.wait_text("h1", "kept");
    cluster.stop_scheduler(Signal::SIGTERM);
    reload();
    cluster.start_scheduler();
    browser.wait_text("h1", "kept");
}
