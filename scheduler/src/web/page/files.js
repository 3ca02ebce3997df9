// A listing is costly, and one on storage may switch a node on, so it is not repeated with the page.

import { get } from "./api.js";
import { h } from "./dom.js";
import { size } from "./format.js";
import { empty, pager, prose, section, stretch, table, warnings } from "./parts.js";
import { here, pageStart, query, refresh } from "./route.js";

let listing = {};

function list(address, from, version) {
  const key = JSON.stringify([address, from, version]);
  if (listing.key !== key) {
    const mine = (listing = { key });
    get("files", { ...address, from }).then(
      (answer) => {
        mine.answer = answer;
        refresh();
      },
      (failure) => {
        if (failure.mayPass) mine.key = null;
        else mine.answer = { files: [], problem: failure.message };
      });
  }
  return listing.answer;
}

function note(file) {
  if (file.on_node) return file.kind === "folder" ? prose("not collected; `ranq get` fetches it") : "still on the node";
  return { link: `link to ${file.link_target}`, folder: "empty folder" }[file.kind];
}

export function filesSection(address, job, params) {
  const again = (label) => h("a.button", { href: here({ listed: (Number(params.listed) || 0) + 1 }) }, label);
  if (job.output_folder && !params.listed) return section("Files", again("List them"), empty(`They are on storage, in ${job.output_folder}.`));
  const from = Number(pageStart("files")) || 0;
  const answer = list(address, from, [job.ended_at, job.outputs, params.listed]);
  if (!answer) return section("Files", null, empty("Listing…"));
  const { files, total, next, problem } = answer;
  const link = (file) => h("a", { href: `download/file${query(address)}&path=${file.path_in_url}` }, file.path);
  const none = job.ended_at ? "It left no files. Save them under `$RANQ_OUTPUT`." : "Its files are collected when it ends.";
  return section("Files", job.output_folder ? again("List again") : total > 1 && h("small", prose(`\`ranq get ${job.id}\` fetches them all`)),
    warnings(problem ? [problem] : []),
    files.length === 0 ? !problem && empty(job.output_folder ? "There are none on its storage." : none) : table(files, (file) => file.path_in_url, [
      ["Path", "path", (file) => [file.kind === "file" ? link(file) : file.path, " ", h("small", note(file))]],
      ["Node", "tight.minor.quiet", (file) => file.node],
      ["Size", "tight.figure", (file) => file.kind === "file" && size(file.size_bytes)],
    ]),
    pager("files", next, files.length > 0 && stretch(from, files.length, total)));
}
