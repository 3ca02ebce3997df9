import { query } from "./route.js";

export class Failure extends Error {
  constructor(status, message) {
    super(message);
    this.isSignedOut = status === 401;
    this.mayPass = status === 0 || status >= 500;
  }
}

export async function open(what, params = {}, signal) {
  const response = await fetch(`api/${what}${query(params)}`, { signal }).catch(() => {
    throw new Failure(0, "`ranq dashboard` has stopped; run it again");
  });
  if (!response.ok) throw new Failure(response.status, await response.text());
  return response;
}

export async function get(what, params) {
  const response = await open(what, params);
  return response.json().catch(() => {
    throw new Failure(0, "the answer broke off");
  });
}
