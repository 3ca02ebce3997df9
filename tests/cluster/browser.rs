//! The web page in headless Chromium.

use crate::support::{chromium::Chromium, web::Dashboard, *};
use nix::sys::signal::Signal;
use serde_json::json;

const MARKUP: &str = "<script>alert(1)</script>";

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
