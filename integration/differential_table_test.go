package integration

import (
	"net/http"
	"slices"
	"strings"
)

var (
	everyProtocol = []clientProtocol{overHTTP10, overHTTP11, overHTTP2, overHTTP3}
	since11       = []clientProtocol{overHTTP11, overHTTP2, overHTTP3}
	http11And2    = []clientProtocol{overHTTP11, overHTTP2}
	http11And3    = []clientProtocol{overHTTP11, overHTTP3}
	http2Only     = []clientProtocol{overHTTP2}
)

const (
	matchNothing = "lb_retry_match {\nheader Never sent\n}\n"
	matchPost    = "lb_retry_match {\nmethod POST\n}\n"
	match503     = "lb_retry_match {\nexpression `{rp.status_code} == 503`\n}\n"
	oneRetry     = "lb_retries 1\n"
	twoRetries   = "lb_retries 2\n"
	tryDuration  = "lb_try_duration 1m\nlb_try_interval 1ms\n"
	errorPage    = "handle_errors {\nrespond \"error {err.status_code}\" {err.status_code}\n}"
)

var (
	succeeds    = responds(http.StatusOK)
	unavailable = responds(http.StatusServiceUnavailable)
	asEvents    = setHeader("Content-Type", "text/event-stream")
	asGRPC      = setHeader("Content-Type", "application/grpc")
	// firstEvent begins an event stream.
	firstEvent = backendScript{readRequest, asEvents, sendText(streamMessage), flushResponse}
	// firstReply begins the response to a gRPC call whose client goes on sending.
	firstReply = backendScript{readMessage, asGRPC, sendText(streamMessage), flushResponse}
)

func inTurn(answers ...backendScript) []backendScript { return answers }

// always gives every arrival the same answer.
func always(steps ...func(*arrival)) []backendScript { return []backendScript{steps} }

// then returns a script with more steps.
func (s backendScript) then(steps ...func(*arrival)) backendScript { return slices.Concat(s, steps) }

func scenarios() []scenario {
	return slices.Concat(
		plainScenarios(), streamScenarios(), grpcScenarios(), departureScenarios(),
		failureScenarios(), probeScenarios(), retryScenarios(), handlerScenarios(),
	)
}

// plainScenarios have no failure.
func plainScenarios() []scenario {
	long := strings.Repeat("0123456789", 30_000)
	longChat := strings.Replace(chatBody, "Hello", long, 1)
	return []scenario{{
		name: "a GET", clients: everyProtocol,
		client: getsPage, answers: inTurn(succeeds),
		caddy: facts{"status": "200", "runs": "a", "{rp.retries}": "0", "{rp.upstream.hostport}": "a"},
	}, {
		name: "a chat", clients: everyProtocol,
		client: chats, answers: inTurn(succeeds),
		caddy: facts{"status": "200", "backend's body": chatBody},
	}, {
		name:   "a HEAD",
		client: sends(http.MethodHead, "/page", ""), answers: inTurn(succeeds),
		caddy: facts{"header Content-Length": "10", "body": ""},
	}, {
		name:    "a long chat with a long answer",
		client:  postsJSON(chatPath, longChat),
		answers: always(readRequest, sendText(long)),
		caddy:   facts{"backend's body": digestOf([]byte(longChat)), "body": digestOf([]byte(long))},
	}, {
		name:   "a chat that is not JSON",
		client: postsJSON(chatPath, chatBody[:30]), answers: inTurn(responds(400)),
		caddy: facts{"status": "400", "backend's body": chatBody[:30]},
	}, {
		name: "a chat with request and response buffers", proxy: "request_buffers 4KiB\nresponse_buffers 4KiB",
		client: chats, answers: inTurn(succeeds),
		caddy: facts{"status": "200", "backend's body": chatBody},
	}, {
		name:   "the app sets a cookie",
		client: getsPage, answers: always(setHeader("Set-Cookie", "login=1"), sendText("welcome")),
		caddy: facts{"header Set-Cookie": "login=1"},
		allowed: []difference{
			{rings: returningUser, because: cookieBesideApps, instead: privateCookie},
		},
	}, {
		name:   "the app sets a cookie with a 500",
		client: getsPage, answers: always(setHeader("Set-Cookie", "login=1"), sendStatus(500)),
		caddy: facts{"status": "500", "header Set-Cookie": "login=1"},
		allowed: []difference{
			{rings: newcomer | returningUser, because: cookieBesideApps, instead: privateCookie},
		},
	}, {
		name:   "a page for shared caches",
		client: getsPage, answers: always(setHeader("Cache-Control", "public, max-age=600"), sendText("news")),
		caddy: facts{"header Cache-Control": "public, max-age=600"},
		allowed: []difference{
			{rings: newcomer, because: noCookieIfShared, instead: facts{
				"ring's cookies": "", "header Cache-Control": "public, max-age=600",
			}},
		},
	}, {
		name: "103 before the response", clients: since11,
		client: getsPage, answers: always(setHeader("Link", "</a.css>"), sendStatus(103), sendText("page")),
		caddy: facts{"1xx": "103 </a.css>", "status": "200"},
	}, {
		name:   "a chat that expects 100",
		client: postsJSON(chatPath, chatBody, "Expect", "100-continue"), answers: inTurn(succeeds),
		caddy: facts{"1xx": "100", "backend's body": chatBody},
	}, {
		name: "trailers both ways", clients: http11And2,
		client:  chatsWithTrailer,
		answers: always(readRequest, sendText("done"), flushResponse, setTrailer("Checksum", "5678")),
		caddy:   facts{"backend's trailer": "Checksum: 1234", "trailer": "Checksum: 5678"},
	}, {
		name:   "413 before the body is read",
		client: postsForm, answers: always(sendStatus(413)),
		caddy: facts{"status": "413"},
	}, {
		name: "a GET over FastCGI", backend: fastCGIBackend,
		client: getsPage, answers: inTurn(succeeds),
		caddy: facts{"body": "status 200", "runs": "a"},
	}, {
		name: "a chat over FastCGI", clients: http11And3, backend: fastCGIBackend,
		client: chats, answers: inTurn(succeeds),
		caddy: facts{"backend's body": chatBody, "runs": "a"},
	}}
}

func streamScenarios() []scenario {
	twoEvents := inTurn(firstEvent.then(awaitClient, sendText("data: last\n\n")))
	return []scenario{{
		name: "an event stream", clients: everyProtocol,
		client: follows(eventsRequest), answers: twoEvents,
		caddy: facts{"message": streamMessage, "body": "data: last\n\n", "end": "clean"},
	}, {
		name:   "a streamed chat",
		client: follows(chatRequest), answers: twoEvents,
		caddy: facts{"message": streamMessage, "body": "data: last\n\n", "end": "clean"},
	}, {
		name:   "a streamed chat ends with no event",
		client: ignoringFraming(chats), answers: always(readRequest, asEvents, flushResponse),
		caddy: facts{"status": "200", "end": "clean", "runs": "a"},
	}, {
		name: "the client closes a WebSocket", clients: since11,
		client: usesSocket(true), answers: always(echoOnSocket(false)),
		caddy: facts{"message": streamMessage, "backend's socket": "clean"},
	}, {
		name:   "the backend closes a WebSocket",
		client: usesSocket(false), answers: always(echoOnSocket(true)),
		caddy: facts{"message": streamMessage, "end": "clean"},
	}, {
		name: "the backend refuses a WebSocket", clients: http11And2,
		client: usesSocket(true), answers: inTurn(responds(403)),
		caddy: facts{"status": "403"},
	}}
}

func grpcScenarios() []scenario {
	serverEnds := inTurn(firstReply.then(setTrailer("Grpc-Status", "0")))
	return []scenario{{
		name: "a gRPC stream both ways", clients: http2Only, backend: http2Backend,
		client: endsCallAfterReply, answers: inTurn(firstReply.then(readRequest, setTrailer("Grpc-Status", "0"))),
		caddy: facts{"backend's message": streamMessage, "message": streamMessage, "trailer": "Grpc-Status: 0"},
	}, {
		name: "a gRPC server ends first", clients: http2Only, backend: http2Backend,
		client: keepsSending, answers: serverEnds,
		caddy: facts{"trailer": "Grpc-Status: 0"},
	}, {
		name: "a gRPC server ends first with lb_retry_match", clients: http2Only, backend: http2Backend,
		proxy:  oneRetry + matchPost,
		client: keepsSending, answers: serverEnds,
		caddy: facts{"trailer": "Grpc-Status: 0"},
	}, {
		name: "a gRPC server answers with status 14 alone", clients: http2Only, backend: http2Backend,
		client: keepsSending, answers: always(readMessage, asGRPC, setHeader("Grpc-Status", "14")),
		caddy: facts{"header Grpc-Status": "14", "runs": "a"},
		allowed: []difference{
			{rings: newcomer, because: grpcUnavailable, instead: facts{"ring's cookies": "", "header Cache-Control": ""}},
		},
	}, {
		name: "a gRPC server resets a stream", clients: http2Only, backend: http2Backend,
		client: follows(openCall), answers: inTurn(firstReply.then(awaitClient, dropConnection)),
		caddy: facts{"message": streamMessage, "end": "broken"},
	}, {
		name: "a gRPC server ends first after the client's backend has refused", clients: http2Only, backend: http2Backend,
		stopped: ownBackend, without: newcomer | promptRing,
		client: keepsSending, answers: serverEnds,
		caddy: facts{"status": "502", "runs": ""},
		allowed: []difference{
			{
				rings: headerRing, because: refusedGoesOn, like: "a gRPC server ends first",
				instead: ranOn("b", oneMoreTry, failuresOn("a")),
			}, {
				rings: returningUser, because: pinnedWaitsFirst, like: "a gRPC server ends first",
				instead: ranOn("b", oneMoreTry, privateCookie),
			},
		},
	}, {
		name: "413 during an upload", clients: http2Only, backend: http2Backend,
		client: keepsSending, answers: always(readMessage, sendStatus(413), sendText("too large")),
		caddy: facts{"status": "413", "body": "too large", "end": "clean"},
	}, {
		name: "413 during an upload with lb_retry_match", clients: http2Only, backend: http2Backend,
		proxy:  oneRetry + matchPost,
		client: keepsSending, answers: always(readMessage, sendStatus(413), sendText("too large")),
		caddy: facts{"status": "413", "body": "too large", "end": "clean"},
	}}
}

// departureScenarios have a client that leaves, or a backend that leaves once its response has begun.
func departureScenarios() []scenario {
	return []scenario{{
		name: "the client leaves during its upload", clients: http2Only, backend: http2Backend,
		client: leavesUnanswered(openCall), answers: always(readMessage, letClientGoOn, awaitHangUp),
		caddy: facts{"status": "none", "runs": "a"},
	}, {
		name: "the client of a GET leaves before the response", clients: since11,
		client: leavesUnanswered(pageRequest), answers: always(readRequest, letClientGoOn, awaitHangUp),
		caddy: facts{"logged status": "499", "passive failures": "", "runs": "a"},
	}, {
		name:   "the client of a chat leaves before the response",
		client: leavesUnanswered(chatRequest), answers: always(readRequest, letClientGoOn, awaitHangUp),
		caddy: facts{"logged status": "499", "passive failures": "", "runs": "a"},
	}, {
		name: "the client leaves an event stream", clients: since11,
		client: leavesAfterOneMessage(eventsRequest), answers: inTurn(firstEvent.then(awaitHangUp)),
		caddy: facts{"message": streamMessage, "passive failures": ""},
	}, {
		name:   "the client leaves a streamed chat",
		client: leavesAfterOneMessage(chatRequest), answers: inTurn(firstEvent.then(awaitHangUp)),
		caddy: facts{"message": streamMessage, "passive failures": ""},
	}, {
		name: "the backend leaves during an upload", clients: http2Only, backend: http2Backend,
		client: keepsSending, answers: always(readMessage, dropConnection),
		caddy: facts{"status": "502", "runs": "a", "passive failures": "a"},
	}, {
		name: "the backend leaves an event stream", clients: http11And2,
		client: follows(eventsRequest), answers: inTurn(firstEvent.then(awaitClient, dropConnection)),
		caddy: facts{"message": streamMessage, "end": "broken", "runs": "a"},
	}, {
		name:   "the backend leaves a streamed chat",
		client: follows(chatRequest), answers: inTurn(firstEvent.then(awaitClient, dropConnection)),
		caddy: facts{"message": streamMessage, "end": "broken", "runs": "a"},
	}, {
		name:    "the backend leaves a chat before its first event",
		client:  chats,
		answers: inTurn(backendScript{readRequest, asEvents, flushResponse, dropConnection}, succeeds),
		caddy:   facts{"status": "200", "end": "broken", "runs": "a"},
		allowed: []difference{{rings: promptRing, because: headersWait, like: "a chat", instead: ranOn("a b")}},
	}}
}

// failureScenarios have no retry option, so Caddy's policy tries once.
func failureScenarios() []scenario {
	failsOnce := facts{"status": "502", "runs": "a", "passive failures": "a"}
	return []scenario{{
		name: "a GET is cut once", clients: http11And3,
		client: getsPage, answers: inTurn(cuts, succeeds),
		caddy: failsOnce,
		allowed: []difference{
			{
				rings: keyless, because: cutGetGoesOn, like: "a GET",
				instead: ranOn("a b", failuresOn("a")),
			},
			{rings: returningUser, because: pinnedGetRepeats, like: "a GET", instead: ranOn("a a")},
		},
	}, {
		name: "a GET is cut once over FastCGI", backend: fastCGIBackend,
		client: getsPage, answers: inTurn(cuts, succeeds),
		caddy: failsOnce,
		allowed: []difference{
			{
				rings: keyless, because: cutGetGoesOn, like: "a GET over FastCGI",
				instead: ranOn("a b", failuresOn("a")),
			},
			{rings: returningUser, because: pinnedGetRepeats, like: "a GET over FastCGI", instead: ranOn("a a")},
		},
	}, {
		name: "a GET is always cut", clients: http11And3,
		client: getsPage, answers: inTurn(cuts),
		caddy: failsOnce,
		allowed: []difference{
			{rings: keyless, because: cutGetGoesOn, instead: ranOn("a b")},
			{rings: returningUser, because: pinnedGetRepeats, instead: ranOn("a a")},
		},
	}, {
		name:   "a POST is cut",
		client: postsForm, answers: inTurn(cuts, succeeds),
		caddy: failsOnce,
	}, {
		name: "a chat is cut once", clients: http11And3,
		client: chats, answers: inTurn(cuts, succeeds),
		caddy: failsOnce,
		allowed: []difference{
			{rings: promptRing, because: cutCallGoesOn, like: "a chat", instead: ranOn("a b", failuresOn("a"))},
		},
	}, {
		name:   "a chat is always cut",
		client: chats, answers: inTurn(cuts),
		caddy:   failsOnce,
		allowed: []difference{{rings: promptRing, because: cutCallGoesOn, instead: ranOn("a b")}},
	}, {
		name:   "a GET gets 500",
		client: getsPage, answers: inTurn(responds(500), succeeds),
		caddy: facts{"status": "500", "runs": "a"},
	}, {
		name:   "a GET gets 503 once",
		client: getsPage, answers: inTurn(unavailable, succeeds),
		caddy:   facts{"status": "503", "runs": "a", "passive failures": ""},
		allowed: []difference{{rings: keyless, because: unservedGetGoesOn, like: "a GET", instead: ranOn("a b")}},
	}, {
		name: "a GET always gets 503 with unhealthy_status", proxy: "unhealthy_status 5xx",
		client: getsPage, answers: inTurn(unavailable),
		caddy:   facts{"status": "503", "runs": "a", "passive failures": "a"},
		allowed: []difference{{rings: keyless, because: unservedGetGoesOn, instead: ranOn("a b")}},
	}, {
		name: "a chat always gets 503 with unhealthy_status", proxy: "unhealthy_status 5xx",
		client: chats, answers: inTurn(unavailable),
		caddy:   facts{"status": "503", "runs": "a", "passive failures": "a"},
		allowed: []difference{{rings: promptRing, because: unservedCallGoesOn, instead: ranOn("a b c")}},
	}, {
		name:   "a chat gets 503 once",
		client: chats, answers: inTurn(unavailable, succeeds),
		caddy:   facts{"status": "503", "runs": "a"},
		allowed: []difference{{rings: promptRing, because: unservedCallGoesOn, like: "a chat", instead: ranOn("a b")}},
	}, {
		name:   "a chat always gets 429",
		client: chats, answers: inTurn(responds(429)),
		caddy:   facts{"status": "429", "runs": "a"},
		allowed: []difference{{rings: promptRing, because: unservedCallGoesOn, instead: ranOn("a b c")}},
	}, {
		name:   "a POST that is no LLM call gets 504",
		client: postsJSON("/surveys/7/responses", `{"answer": 3}`), answers: inTurn(responds(504)),
		caddy: facts{"status": "504", "runs": "a"},
	}, {
		name: "the client's backend refuses", stopped: ownBackend, without: newcomer,
		client: chats, answers: inTurn(succeeds),
		caddy: facts{"status": "502", "runs": "", "passive failures": "a"},
		allowed: []difference{
			{
				rings: headerRing | promptRing, because: refusedGoesOn, like: "a chat",
				instead: ranOn("b", oneMoreTry, failuresOn("a")),
			}, {
				rings: returningUser, because: pinnedWaitsFirst, like: "a chat",
				instead: ranOn("b", oneMoreTry, privateCookie),
			},
		},
	}, {
		name: "every backend refuses", stopped: everyBackend, without: returningUser,
		client: getsPage, answers: inTurn(succeeds),
		caddy:   facts{"status": "502", "runs": "", "passive failures": "unreached"},
		allowed: []difference{{rings: unpinned, because: refusedGoesOn, instead: facts{"{rp.retries}": "2"}}},
	}}
}

// probeScenarios have a backend that fails its probes.
func probeScenarios() []scenario {
	return []scenario{{
		name: "a GET after its app has died", deadApp: true, without: keyless,
		client: getsPage, answers: inTurn(succeeds),
		caddy: facts{"status": "503", "runs": "a"},
		allowed: []difference{
			{rings: headerRing, because: keysLeaveFailing, like: "a GET", instead: ranOn("b")},
			{rings: returningUser, because: usersLeaveFailing, like: "a GET", instead: ranOn("a b", privateCookie)},
		},
	}, {
		// The visit that shows the ring the dead app is one passive failure. The probes must add none.
		name: "a GET after its app has died with unhealthy_status", proxy: "unhealthy_status 5xx",
		deadApp: true, without: keyless | returningUser,
		client: getsPage, answers: inTurn(succeeds),
		caddy: facts{"status": "503", "runs": "a", "passive failures": "a a"},
		allowed: []difference{
			{rings: headerRing, because: keysLeaveFailing, like: "a GET", instead: ranOn("b", failuresOn("a"))},
		},
	}}
}

// retryScenarios have the operator's retry options. Caddy's policy sends a retry to the same backend.
func retryScenarios() []scenario {
	retried := facts{"status": "200", "runs": "a a", "{rp.retries}": "1"}
	notRetried := facts{"status": "502", "runs": "a"}
	toNextBackend := []difference{{rings: unpinned, because: retryGoesToNext, instead: ranOn("a b")}}
	return []scenario{{
		name: "lb_retries and a GET that is cut once", clients: since11, proxy: twoRetries,
		client: getsPage, answers: inTurn(cuts, succeeds),
		caddy:   retried,
		allowed: toNextBackend,
	}, {
		name: "lb_retries and a WebSocket that is cut once", clients: http11And2, proxy: twoRetries,
		client: usesSocket(true), answers: inTurn(backendScript{dropConnection}, backendScript{echoOnSocket(false)}),
		caddy:   facts{"message": streamMessage, "runs": "a a"},
		allowed: toNextBackend,
	}, {
		name: "lb_retries and a GET that is always cut", proxy: twoRetries,
		client: getsPage, answers: inTurn(cuts),
		caddy:   facts{"status": "502", "runs": "a a a", "passive failures": "a a a"},
		allowed: []difference{{rings: unpinned, because: retryGoesToNext, instead: ranOn("a b c", failuresOn("a b c"))}},
	}, {
		name: "lb_retries and a POST that is cut", proxy: twoRetries,
		client: postsForm, answers: inTurn(cuts, succeeds),
		caddy: notRetried,
	}, {
		name: "lb_retries 1 and a chat that is always cut", proxy: oneRetry,
		client: chats, answers: inTurn(cuts),
		caddy:   notRetried,
		allowed: []difference{{rings: promptRing, because: cutCallGoesOn, instead: ranOn("a b")}},
	}, {
		name: "lb_retries 1 and a chat that always gets 503", proxy: oneRetry,
		client: chats, answers: inTurn(unavailable),
		caddy:   facts{"status": "503", "runs": "a"},
		allowed: []difference{{rings: promptRing, because: unservedCallGoesOn, instead: ranOn("a b")}},
	}, {
		name: "lb_retries and every backend refuses", proxy: oneRetry, stopped: everyBackend, without: returningUser,
		client: postsForm, answers: inTurn(succeeds),
		caddy:   facts{"status": "502", "{rp.retries}": "1", "passive failures": "unreached unreached"},
		allowed: []difference{{rings: unpinned, because: retryGoesToNext, instead: facts{"{rp.upstream.fails}": "0"}}},
	}, {
		name: "lb_try_duration and a GET that is cut once", proxy: tryDuration,
		client: getsPage, answers: inTurn(cuts, succeeds),
		caddy:   retried,
		allowed: toNextBackend,
	}, {
		name: "lb_retry_match for nothing and a GET that is cut", proxy: twoRetries + matchNothing,
		client: getsPage, answers: inTurn(cuts, succeeds),
		caddy: notRetried,
	}, {
		name: "lb_retry_match for nothing and a chat that is cut", proxy: twoRetries + matchNothing,
		client: chats, answers: inTurn(cuts, succeeds),
		caddy: notRetried,
	}, {
		name: "lb_retry_match for nothing and a chat that gets 503", proxy: twoRetries + matchNothing,
		client: chats, answers: inTurn(unavailable, succeeds),
		caddy: facts{"status": "503", "runs": "a"},
	}, {
		name: "lb_retry_match alone for nothing and a GET that is cut", proxy: matchNothing,
		client: getsPage, answers: inTurn(cuts, succeeds),
		caddy: notRetried,
	}, {
		name: "lb_retry_match for 503 and a GET that gets it once", proxy: twoRetries + match503,
		client: getsPage, answers: inTurn(unavailable, succeeds),
		caddy:   retried,
		allowed: toNextBackend,
	}, {
		name: "lb_retry_match for 503 and a GET that always gets it", proxy: oneRetry + match503,
		client: getsPage, answers: inTurn(unavailable),
		caddy:   facts{"status": "503", "body": "", "runs": "a a", "passive failures": ""},
		allowed: toNextBackend,
	}, {
		name: "lb_retry_match for 503 with unhealthy_status", proxy: oneRetry + match503 + "unhealthy_status 503",
		client: getsPage, answers: inTurn(unavailable),
		caddy:   facts{"status": "503", "passive failures": "a a"},
		allowed: []difference{{rings: unpinned, because: retryGoesToNext, instead: ranOn("a b", failuresOn("a b"))}},
	}, {
		name: "lb_retry_match alone for 503 and a GET that gets it once", proxy: match503,
		client: getsPage, answers: inTurn(unavailable, succeeds),
		caddy:   facts{"status": "503", "body": "", "runs": "a"},
		allowed: []difference{{rings: keyless, because: unservedGetGoesOn, like: "a GET", instead: ranOn("a b")}},
	}, {
		name: "lb_retry_match for 503 and a POST that gets it once", proxy: oneRetry + match503 + "request_buffers 4KiB",
		client: postsForm, answers: inTurn(unavailable, succeeds),
		caddy:   retried,
		allowed: toNextBackend,
	}, {
		name:   "lb_retry_match for a transport error and a GET that is cut once",
		proxy:  oneRetry + "lb_retry_match {\nexpression `{rp.is_transport_error} == true`\n}",
		client: getsPage, answers: inTurn(cuts, succeeds),
		caddy:   retried,
		allowed: toNextBackend,
	}, {
		name: "lb_retry_match for POST and a POST that is cut once", proxy: twoRetries + matchPost + "request_buffers 4KiB",
		client: postsForm, answers: inTurn(cuts, succeeds),
		caddy:   facts{"status": "200", "runs": "a a", "backend's body": "item=7"},
		allowed: toNextBackend,
	}, {
		name: "lb_retry_match for POST and a GET that is cut", proxy: twoRetries + matchPost,
		client: getsPage, answers: inTurn(cuts, succeeds),
		caddy: notRetried,
	}, {
		name: "lb_retry_match for GET and a GET that is cut once", clients: http11And3,
		proxy:  twoRetries + "lb_retry_match {\nmethod GET\n}",
		client: getsPage, answers: inTurn(cuts, succeeds),
		caddy:   retried,
		allowed: toNextBackend,
	}}
}

// handlerScenarios have handle_response or handle_errors.
func handlerScenarios() []scenario {
	const replace5xx = "@failed status 5xx\nhandle_response @failed {\nrespond \"sorry for {rp.status_code}\" 200\n}"
	return []scenario{{
		name:   "handle_response copies the response",
		proxy:  "handle_response {\ncopy_response_headers\ncopy_response 201\n}",
		client: chats, answers: inTurn(succeeds),
		caddy: facts{"status": "201", "body": "status 200"},
	}, {
		name: "handle_response replaces a 503", proxy: replace5xx,
		client: getsPage, answers: inTurn(unavailable),
		caddy:   facts{"status": "200", "body": "sorry for 503", "runs": "a"},
		allowed: []difference{{rings: keyless, because: unservedGetGoesOn, instead: ranOn("a b")}},
	}, {
		name: "handle_response replaces a 404", proxy: "handle_response {\nrespond \"no such page\" 404\n}",
		client: getsPage, answers: inTurn(responds(404)),
		caddy:   facts{"status": "404", "body": "no such page"},
		allowed: []difference{{rings: newcomer, because: cookieForNewcomers, instead: privateCookie}},
	}, {
		name:   "handle_response raises an error",
		proxy:  "@missing status 404\nhandle_response @missing {\nerror 410\n}",
		site:   errorPage,
		client: getsPage, answers: inTurn(responds(404)),
		caddy: facts{"body": "error 410", "passive failures": ""},
	}, {
		name: "handle_errors and a GET that is always cut", site: errorPage,
		client: getsPage, answers: inTurn(cuts),
		caddy: facts{"body": "error 502", "runs": "a"},
		allowed: []difference{
			{rings: keyless, because: cutGetGoesOn, instead: ranOn("a b")},
			{rings: returningUser, because: pinnedGetRepeats, instead: ranOn("a a")},
		},
	}, {
		name:  "handle_errors and not handle_response gets what lb_retry_match has rejected",
		proxy: oneRetry + match503 + replace5xx, site: errorPage,
		client: getsPage, answers: inTurn(unavailable),
		caddy:   facts{"body": "error 503", "runs": "a a", "passive failures": ""},
		allowed: []difference{{rings: unpinned, because: retryGoesToNext, instead: ranOn("a b")}},
	}, {
		name: "handle_errors sends a chat to a spare proxy", stopped: everyBackend, without: returningUser,
		site: "handle_errors {\nreverse_proxy SPARE\n}", spare: true,
		client: chats, answers: inTurn(succeeds),
		caddy:   facts{"status": "200", "runs": "spare", "backend's body": chatBody},
		allowed: []difference{{rings: unpinned, because: refusedGoesOn, instead: facts{"{rp.retries}": "2"}}},
	}, {
		name: "handle_errors sends a cut GET to a spare proxy", proxy: oneRetry + matchNothing,
		site: "handle_errors {\nreverse_proxy SPARE\n}", spare: true,
		client: getsPage, answers: inTurn(cuts, succeeds),
		caddy: facts{"status": "200", "runs": "a spare"},
	}, {
		name: "handle_errors and every backend refuses a chat",
		site: errorPage, stopped: everyBackend, without: returningUser,
		client: chats, answers: inTurn(succeeds),
		caddy:   facts{"body": "error 502"},
		allowed: []difference{{rings: unpinned, because: refusedGoesOn, instead: facts{"{rp.retries}": "2"}}},
	}}
}
