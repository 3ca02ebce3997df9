//! Real nodes' supplies on loopback, with a store in place of the scheduler.

use super::*;
use futures_util::{FutureExt, future::join_all};
use ranq_files::{Folder, Origin, STAGING, Source, blob_of_bytes, lay_out};
use ranq_proto::v1::{Extent, TreePlace};
use std::{
    fs,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};
use wire::{Reply, Want};

const MIB: usize = 1 << 20;

struct Rig {
    dir: tempfile::TempDir,
    secret: String,
    nodes: usize,
    files: Vec<(File, bytes::Bytes)>,
    from_scheduler: AtomicU64,
}

fn entry(path: &str, data: Vec<u8>) -> (File, bytes::Bytes) {
    let Blob { sha256, size } = blob_of_bytes(&data);
    (File { path: path.into(), sha256, size, ..File::default() }, data.into())
}

impl Rig {
    fn new(nodes: usize) -> Self {
        let pattern = Vec::from_iter(0..251);
        let large = entry("work/large", pattern.repeat(LEAST_BYTES as usize / nodes / 250));
        let small = (0..20).map(|at| entry(&format!("work/{at}"), vec![at; at.into()]));
        let (dir, secret) = (tempfile::tempdir().unwrap(), ranq_proto::random_hex(16).unwrap());
        Self { dir, secret, nodes, files: small.chain([large]).collect(), from_scheduler: 0.into() }
    }

    fn assignment(&self, node: usize) -> Assignment {
        // An address of its own, so that no other test has the port.
        let own = u8::from_str_radix(&self.secret[..2], 16).unwrap();
        let addresses = Vec::from_iter((1..=self.nodes).map(|at| format!("127.252.{own}.{at}")));
        let tree = TreePlace::of(node, self.nodes, |at| &addresses[at], &self.secret);
        Assignment { tree, node_rank: node as u32, ..Default::default() }
    }

    fn route(&self, node: usize) -> Route {
        Route::of(&self.assignment(node), Service::Files).unwrap()
    }

    fn home(&self, node: usize) -> std::path::PathBuf {
        self.dir.path().join(node.to_string())
    }

    fn scheduler(
        &self,
        ranges: &[BlobRange],
    ) -> stream::BoxStream<'_, Result<Vec<Piece>, TransferError>> {
        let source = |range: &BlobRange| {
            let (_, data) = self.files.iter().find(|(it, _)| blob_of(it) == range.blob).unwrap();
            let origin = Origin::Memory(data.clone());
            Source { blob: range.blob.clone().unwrap(), origin, offset: range.offset }
        };
        let count = |pieces: &Vec<Piece>| {
            self.from_scheduler
                .fetch_add(pieces.iter().map(|it| it.data.len() as u64).sum(), Relaxed);
        };
        read_pieces(ranges.iter().map(source).collect()).inspect_ok(count).err_into().boxed()
    }

    /// Fetches the files that `is_needed` picks, and goes on serving them.
    async fn run_with(&self, node: usize, is_needed: impl Fn(&File) -> bool) {
        let files = Vec::from_iter(self.files.iter().map(|it| it.0.clone()).filter(is_needed));
        fs::create_dir(self.home(node)).unwrap();
        let folder = Folder::open(&self.home(node)).unwrap();
        let staging = BlobStore::staging(folder.clone(), STAGING);
        let mut supply = Supply::open(&self.assignment(node), std::future::pending());
        supply.offer(|| Stock::new(staging.clone(), &[]).with_files(folder.clone(), &files));
        let wanted = staging.missing(blobs_of(&files)).await.unwrap();
        let fetched = supply.fetch(|ranges| self.scheduler(ranges), wanted, &staging);
        tokio::time::timeout(WINDOW * 60, fetched).await.unwrap().unwrap();
        assert!(folder.enter(|dir| lay_out(dir, "", &staging, &files)).is_empty());
        for (file, data) in self.files.iter().filter(|(it, _)| files.contains(it)) {
            let there = fs::read(self.home(node).join(ranq_files::path_of(&file.path))).unwrap();
            assert!(there.ends_with(data) && there.len() as u64 == file.size);
        }
    }

    async fn run(&self, node: usize) {
        self.run_with(node, |_| true).await
    }

    fn copies(&self) -> f64 {
        let one = total_bytes(&blobs_of(self.files.iter().map(|(file, _)| file)));
        self.from_scheduler.load(Relaxed) as f64 / one as f64
    }

    /// A node that promises the large file, and then sends up to this many zeroes. On its first
    /// link it pauses before each part.
    async fn play_bad_node(&self, node: usize, most: u64, mut pause: Duration) {
        let route = self.route(node);
        let listener = tokio::net::TcpListener::bind(route.own).await.unwrap();
        let serve = async move |stream, pause| {
            let mut link = route.tls()?.accept(stream).await?;
            wire::send(&mut link, &Reply { is_ready: true, ..Reply::default() }).await?;
            let Want { ranges, .. } = wire::receive(&mut link).await?;
            let left = Vec::from_iter(ranges.chunks(1).map(bytes_left));
            let will_send = left.iter().map(|bytes| *bytes > MIB as u64).collect();
            wire::send(&mut link, &Reply { will_send, ..Reply::default() }).await?;
            for part in vec![0; most.min(left.into_iter().max().unwrap()) as usize].chunks(1 << 16)
            {
                tokio::time::sleep(pause).await;
                let parts = vec![part.to_vec().into()];
                wire::send(&mut link, &Reply { parts, has_all: true, ..Reply::default() }).await?;
            }
            io::Result::Ok(())
        };
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let _ = serve(stream, std::mem::take(&mut pause)).await;
            }
        });
    }
}

#[tokio::test]
async fn one_copy_serves_a_chain_and_a_tree() {
    for nodes in [4, 20] {
        let rig = Rig::new(nodes);
        join_all((0..nodes).map(|node| rig.run(node))).await;
        assert_eq!(rig.copies(), 1.0);
    }
}

#[tokio::test]
async fn a_late_node_is_served_from_where_the_files_have_moved_to() {
    let mut rig = Rig::new(8);
    let (file, data) = entry("restored/sparse", vec![7; 1000]);
    let extents = vec![Extent { offset: 5000, size: 1000 }];
    rig.files.push((File { extents, size: 6000, ..file }, data));
    rig.run(0).await;
    fs::rename(rig.home(0).join("restored/sparse"), rig.home(0).join("work/sparse")).unwrap();
    rig.run(1).await;
    assert_eq!(rig.copies(), 1.0);
}

#[tokio::test]
async fn a_node_gives_only_what_the_attempt_has_and_only_to_its_gang() {
    let mut rig = Rig::new(8);
    rig.files.push(entry("work/own", vec![9; 777]));
    rig.run_with(0, |file| file.path != b"work/own").await;
    // Even a file that lies there under its digest is not on offer.
    let (own, data) = rig.files.last().unwrap();
    fs::create_dir_all(rig.home(0).join(STAGING)).unwrap();
    fs::write(rig.home(0).join(STAGING).join(&own.sha256), data).unwrap();
    rig.from_scheduler.store(0, Relaxed);
    rig.run(1).await;
    assert_eq!(rig.from_scheduler.load(Relaxed), 777);

    let stranger = Rig::new(8).route(1);
    assert!(stranger.tls().unwrap().connect(rig.route(0).own).await.is_err());
}

#[tokio::test]
async fn files_that_prep_changes_or_removes_come_from_further_up() {
    let rig = Rig::new(8);
    rig.run(0).await;
    rig.run(1).await;
    fs::write(rig.home(1).join("work/large"), vec![0; rig.files[20].1.len()]).unwrap();
    rig.run(2).await;
    fs::remove_file(rig.home(2).join("work/large")).unwrap();
    rig.run(3).await;
    assert!(rig.copies() < 1.01);
}

#[tokio::test]
async fn wrong_bytes_from_every_source_are_no_error() {
    let rig = Rig::new(16);
    for (node, bytes) in [(2, u64::MAX), (1, 1 << 16), (0, 1)] {
        rig.play_bad_node(node, bytes, Duration::ZERO).await;
    }
    rig.run(3).await;
}

#[tokio::test]
async fn a_slow_node_is_left_for_the_scheduler() {
    let rig = Rig::new(8);
    // All of the file would take a minute.
    rig.play_bad_node(0, u64::MAX, Duration::from_secs(1)).await;
    rig.run(1).await;
    // The scheduler went on from the wrong start that the node had sent, and so had to start again.
    assert!(rig.copies() > 1.5);
}

#[tokio::test]
async fn a_node_that_does_not_answer_is_passed_over() {
    let rig = Rig::new(8);
    tokio::join!(rig.run(0), rig.run(2), rig.run(3));
    assert_eq!(rig.copies(), 1.0);
}

#[tokio::test]
async fn a_slow_node_is_kept_if_the_scheduler_is_slower() {
    let (rig, blob) = (Rig::new(8), blob_of_bytes(&vec![0; 5 * MIB]));
    rig.play_bad_node(0, u64::MAX, Duration::from_secs(1)).await;
    let trickle = |ranges: &[BlobRange]| {
        let bytes = |range: BlobRange| {
            stream::iter(range.offset..).then(move |offset| {
                let piece = Piece { blob: range.blob.clone(), offset, data: vec![0].into() };
                tokio::time::sleep(WINDOW).map(|()| Ok(vec![piece]))
            })
        };
        stream::iter(Vec::from(ranges)).flat_map(bytes)
    };
    let staging = BlobStore::staging(Folder::open(rig.dir.path()).unwrap(), STAGING);
    let mut supply = Supply::open(&rig.assignment(1), std::future::pending());
    let wanted = staging.missing(vec![blob.clone()]).await.unwrap();
    let fetched = tokio::time::timeout(WINDOW * 60, supply.fetch(trickle, wanted, &staging));
    fetched.await.unwrap().unwrap();
    assert!(supply.is_patient && staging.missing(vec![blob]).await.unwrap().is_empty());
}
