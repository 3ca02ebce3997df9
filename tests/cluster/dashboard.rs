//! The web page's sign-in, data and downloads, in plain HTTP. `browser` tests what is drawn.

use crate::support::{
    web::{Dashboard, Reply, try_send},
    *,
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use std::{io::BufRead, os::unix::process::CommandExt};

const WAY_IN: &str = "ranq dashboard";

fn send(address: &str, request: &str, host: &str, cookie: &str) -> Reply {
    let head = format!("{request} HTTP/1.0\r\nHost: {host}\r\nCookie: {cookie}");
    try_send(address, &head, "").unwrap()
}

fn open_link(dashboard: &Dashboard, host: &str) -> Reply {
    let (_, path) = dashboard.link.split_once(&dashboard.address).unwrap();
    send(&dashboard.address, &format!("GET {path}"), host, "")
}

pub struct Visitor {
    dashboard: Dashboard,
    home: String,
    cookie: String,
}

impl Visitor {
    pub fn new(cluster: &Cluster, profile: &str) -> Self {
        Self::sign_in(Dashboard::start(cluster, profile, &[]))
    }

    fn sign_in(dashboard: Dashboard) -> Self {
        let reply = open_link(&dashboard, &dashboard.address);
        let home = reply.header("location").to_owned();
        let (cookie, scope) = reply.header("set-cookie").split_once("; ").unwrap();
        assert!(home.len() > 20);
        assert_has(scope, &format!("Path={home}; HttpOnly"));
        Self { cookie: cookie.to_owned(), dashboard, home }
    }

    pub fn get(&self, path: &str) -> Reply {
        let address = &self.dashboard.address;
        send(address, &format!("GET {}{path}", self.home), address, &self.cookie)
    }

    #[track_caller]
    fn download(&self, query: &str, name: &str) -> Vec<u8> {
        let reply = self.get(&format!("download/{query}"));
        assert!(reply.status == 200, "{}", reply.text());
        let headers = ["content-disposition", "content-type", "x-content-type-options"];
        let disposition = format!("attachment; filename*=UTF-8''{name}");
        assert_eq!(
            headers.map(|name| reply.header(name)),
            [&disposition, "application/octet-stream", "nosniff"]
        );
        reply.bytes()
    }
}

fn column(rows: &Value, field: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}

#[test]
fn a_link_signs_in_once_and_nothing_else_does() {
    let cluster = Builder::default().scheduler(&["--http=127.0.0.1:0"]).start(0);
    let dashboard = Dashboard::start(&cluster, ADMIN, &[]);
    let address = &dashboard.address.clone();
    open_link(&dashboard, "rebound.example").fails(401, "only at 127.0.0.1");
    for path in ["/", "/api/jobs", "/sign-in/", "/sign-in/00"] {
        send(address, &format!("GET {path}"), address, "").fails(401, WAY_IN);
    }
    let visitor = Visitor::sign_in(dashboard);
    open_link(&visitor.dashboard, address).fails(401, "has been used");

    let page = visitor.get("");
    assert_has(page.header("content-security-policy"), "default-src 'none'");
    assert!(!page.header("content-security-policy").contains("unsafe"));
    assert_has(page.text(), "<title>ranq</title>");
    let (home, cookie) = (&format!("GET {}", visitor.home), &visitor.cookie);
    let another = Visitor::new(&cluster, ADMIN);
    send(address, home, address, "").fails(401, WAY_IN);
    send(address, home, address, &another.cookie).fails(401, WAY_IN);
    send(address, &format!("GET {}", another.home), address, cookie).fails(401, WAY_IN);
    send(address, home, "127.0.0.1.rebound.example", cookie).fails(401, WAY_IN);
    send(address, &home.replace("GET", "POST"), address, cookie).fails(405, "read-only");
    let both = format!("{}; {cookie}", another.cookie);
    assert_eq!(send(address, home, "localhost:8000", &both).status, 200);

    let log = cluster.scheduler().stderr();
    let plain = log.split_once("http://").unwrap().1.split('/').next().unwrap();
    for request in ["GET /", "GET /api/jobs", home] {
        send(plain, request, plain, cookie).fails(401, WAY_IN);
    }
}

#[test]
fn another_account_cannot_use_the_link() {
    if !nix::unistd::geteuid().is_root() {
        return skip("being another account needs root");
    }
    let cluster = Cluster::new(0);
    let dashboard = Dashboard::start(&cluster, ADMIN, &[]);
    let mut curl = cluster.command("curl");
    curl.args(["-s", "--noproxy", "*", &dashboard.link]).current_dir("/").uid(65534);
    assert_has(Started::new(&mut curl).finish().ok(), "for another account");
    assert_eq!(Visitor::sign_in(dashboard).get("").status, 200);
}

#[test]
fn the_command_starts_a_browser_on_the_job_or_says_why_not() {
    let cluster = Cluster::new(0);
    cluster.ranq(&["dashboard", "1"]).fails(2, "there is no job 1");
    let job = cluster.submit("", "true");
    cluster.add_program("browser", "echo $1 >opened");
    let start =
        |browser| Started::new(cluster.client(ADMIN, &["dashboard", &job]).env("BROWSER", browser));
    let opening = start("browser");
    wait_until("the browser to get the link", || {
        std::fs::read_to_string(cluster.path("opened"))
            .is_ok_and(|link| link.contains("/sign-in/") && link == opening.stdout())
    });
    let failing = start("no-such-browser");
    wait_until("the advice", || failing.stderr().contains("open the link yourself"));
}

#[test]
fn a_user_sees_what_the_commands_show_until_the_token_is_revoked() {
    let mut cluster = Cluster::new(1);
    let token = cluster.add_user("vision");
    cluster.ranq(&["run", "--command", "echo private | tee $RANQ_OUTPUT/a"]).ok();
    cluster.ranq_as("vision", &["submit", "--command", "echo mine; exec sleep 600"]).ok();
    cluster.wait_lines("2", 1);
    let (user, admin) = (Visitor::new(&cluster, "vision"), Visitor::new(&cluster, ADMIN));
    assert_eq!(column(&user.get("api/jobs").json()["jobs"], "id"), json!([2]));
    assert_eq!(column(&admin.get("api/jobs").json()["jobs"], "id"), json!([2, 1]));
    assert_eq!(admin.get("api/job?job=1").json()["job"], cluster.show("1"));
    for what in "api/job api/tasks api/files api/log api/use download/file download/log".split(' ')
    {
        let path = format!("{what}?job=1&path=a&stream=rank-0.stdout");
        user.get(&path).fails(403, "belongs to another user");
        assert_eq!(admin.get(&path).status, 200, "{what}");
    }
    let tells_of_first = |visitor: &Visitor| {
        let jobs = column(&visitor.get("api/events").json()["events"], "job");
        jobs.as_array().unwrap().contains(&json!(1))
    };
    assert!(tells_of_first(&admin) && !tells_of_first(&user));
    user.get("api/job?job=x").fails(400, "x is not a valid `job`");
    user.get("api/job").fails(400, "`job` is missing");
    user.get("../ranq.db").fails(404, "no such page");

    cluster.stop_scheduler(Signal::SIGTERM);
    assert_eq!(user.get("api/jobs").status, 503);
    cluster.start_scheduler();
    wait_until("the page to come back", || user.get("api/jobs").status == 200);

    let mut log = user.get("api/log?job=2").body.lines();
    assert_has(log.next().unwrap().unwrap(), "rank-0.stdout");
    cluster.ranq(&["token", "revoke", &token]).ok();
    assert!(log.next().is_none());
    for path in ["", "api/map", "api/job?job=2"] {
        let reply = wait_for("an answer", || Some(user.get(path)).filter(|it| it.status != 503));
        reply.fails(401, "revoked");
    }
}

#[test]
fn files_come_as_attachments_from_the_scheduler_a_node_or_storage() {
    let cluster = Builder::default().scheduler(&["--work-limit=1K"]).start(1);
    cluster.write("share/runs/.keep", "");
    cluster.ranq(&["storage", "add", "share", &cluster.at("share")]).ok();
    let script = r#"seq 500000 >left; cd $RANQ_OUTPUT; seq 500000 >big; : >empty; ln -s big link
        mkdir d; echo '<script>' >"d/$(printf 'a"\r\n&+\377').html""#;
    cluster.run("", script).ok();
    cluster.run("--output-to share/runs", script).ok();
    let visitor = Visitor::new(&cluster, ADMIN);
    let big: String = (1..=500_000).map(|number| format!("{number}\n")).collect();
    for job in [1, 2] {
        let files = &visitor.get(&format!("api/files?job={job}")).json()["files"];
        assert_eq!(column(files, "on_node"), json!([false, false, false, false, true]));
        let query = |path: &str| format!("file?job={job}&path={path}");
        assert!(visitor.download(&query("big"), "big") == big.as_bytes());
        assert!(visitor.download(&query("work/left"), "left") == big.as_bytes());
        assert_eq!(visitor.download(&query("empty"), "empty"), b"");
        let odd = query(files[1]["path_in_url"].as_str().unwrap());
        assert_eq!(visitor.download(&odd, "a%22%0D%0A%26%2B%EF%BF%BD.html"), b"<script>\n");
        let refused = |path| visitor.get(&format!("download/{}", query(path)));
        refused("../../ranq.db").fails(404, "has no output");
        refused("link").fails(404, "is not a plain file");
        refused("d").fails(404, "is not a plain file");
    }
}

#[test]
fn a_long_log_is_shown_from_near_its_end_and_downloaded_whole() {
    let cluster = Cluster::new(1);
    let job = cluster.submit("--ranks-per-node 2", "echo $RANK >&2; seq $RANK 500000");
    cluster.ranq(&["wait", &job]).ok();
    let visitor = Visitor::new(&cluster, ADMIN);
    let whole = cluster.ranq(&["logs", &job, "--rank", "1"]).ok();
    let saved = visitor.download("log?job=1&stream=rank-1.stdout", "job-1-rank-1.stdout.log");
    assert!(saved == whole.as_bytes());
    let shown = visitor.get("api/log?job=1&rank=1").text();
    let chunks: Value = shown.lines().map(|it| it.parse::<Value>().unwrap()).collect();
    let start_of = |stream: &str| {
        &chunks.as_array().unwrap().iter().find(|it| it["stream"] == stream).unwrap()["offset"]
    };
    assert_eq!(["rank-1.stdout", "rank-1.stderr"].map(start_of), [whole.len() - (128 << 10), 0]);
    assert!(!shown.contains("rank-0"));
}

#[test]
fn the_pages_of_a_long_list_miss_and_repeat_nothing() {
    let cluster = Cluster::new(1);
    cluster
        .run("--array 0-99", r#"echo "{\"n\": $RANQ_TASK_INDEX}" >$RANQ_OUTPUT/metrics.json"#)
        .ok();
    cluster.run("", "cd $RANQ_OUTPUT; touch $(seq 1001 2010)").ok();
    (3..=51).for_each(|_| drop(cluster.submit("--gpus 1", "true")));
    let visitor = Visitor::new(&cluster, ADMIN);
    let all = |list: &str, query: &str, field: &str| {
        let (mut values, mut next) = (Vec::new(), json!(0));
        while !next.is_null() {
            let page = visitor.get(&format!("api/{list}?{query}={next}")).json();
            let rows = page[list].as_array().unwrap();
            assert!((1..=50).contains(&rows.len()));
            values.extend(rows.iter().map(|row| row[field].clone()));
            next = page["next"].clone();
        }
        Value::from(values)
    };
    assert_eq!(all("jobs", "before", "id"), Value::from_iter((1..=51).rev()));
    assert_eq!(all("tasks", "job=1&from", "index"), Value::from_iter(0..100));
    let sorted = all("tasks", "job=1&sort=n&descending=1&from", "index");
    assert_eq!(sorted, Value::from_iter((0..100).rev()));
    assert_eq!(all("files", "job=2&from", "path"), json!(cluster.files("2")));
}

#[test]
fn the_head_of_a_long_queue_and_old_matches_of_a_search_are_found() {
    let cluster = Cluster::new(1);
    cluster.run("--name first", "false").exits(1);
    cluster.submit("--exclusive", "echo started; exec sleep 600");
    cluster.wait_lines("2", 1);
    let file = cluster.write("jobs.yaml", "- command: 'true'\n".repeat(1300));
    let ids = cluster.ranq(&["submit", &file]).ok();
    let visitor = Visitor::new(&cluster, ADMIN);
    let queue = visitor.get("api/queue").json();
    assert_eq!(column(&queue["jobs"], "id"), Value::from_iter(2..=11));
    assert_eq!((&queue["active"], &queue["has_more"]), (&json!(1000), &json!(true)));

    let found = |filters: &str| {
        let (mut ids, mut next) = (Vec::new(), json!(0));
        while !next.is_null() {
            let mut page = visitor.get(&format!("api/jobs?{filters}&before={next}")).json();
            ids.extend(page["jobs"].as_array().unwrap().iter().map(|job| job["id"].clone()));
            next = page["next"].take();
        }
        ids
    };
    assert_eq!(found("name=first&user=admin&pool=default&since=1h"), [1]);
    assert_eq!(found("state=failed"), [1]);
    assert_eq!(found("node=n0"), [2, 1]);
    assert_eq!(found("node=n0&state=active"), [2]);
    assert_eq!(found("name=first&since=1ms"), [0; 0]);
    visitor.get("api/jobs?state=done").fails(400, "done is not a state");
    // The rig would cancel them one at a time.
    Started::new(cluster.client(ADMIN, &["cancel"]).args(ids.lines())).finish().ok();
}
