package caddyhost

// This file lists what the module assumes about Caddy beyond its documented interfaces. Users build the module with
// Caddys that are newer than ours, and most of these assumptions would fail silently, in traffic. So they are checked
// when a config is loaded (see require.go), and a config that relies on one that does not hold is refused.
//
// Each assumption has a test in this package with its name: TestRetryKeepsRequestPointer, and so on.

// knownGoodCaddy is a version of Caddy in which all assumptions hold.
const knownGoodCaddy = "v2.11.9"

var assumptions = []*assumption{
	// Provisioning.
	{
		name:      "EventsAppIsLoadedFirst",
		statement: "the events app is loaded before a server's routes",
		neededBy:  everyRing,
		inspect:   inspectEventsApp,
	},
	{
		name:      "ContextHasServer",
		statement: "a server is in the context while its routes are provisioned",
		neededBy:  everyRing,
		inspect:   inspectServer,
	},
	{
		name:      "PolicyCanFindItsProxy",
		statement: "a selection policy has its reverse proxy among the context's modules",
		neededBy:  everyRing,
		check:     checkParentProxy,
	},
	{
		name:      "TransportCanBeReplaced",
		statement: "a policy can replace its proxy's Transport while it is provisioned",
		neededBy:  everyRing,
		check:     checkTransportReplaced,
	},
	{
		name:      "RetryOptionsCanBeChanged",
		statement: "a policy can change its proxy's LoadBalancing while it is provisioned",
		neededBy:  everyRing,
		check:     checkRetryOptionsChanged,
	},
	{
		name:      "UpstreamSourceCanBeReplaced",
		statement: "a policy can load and replace its proxy's DynamicUpstreams while it is provisioned",
		neededBy:  withDynamicUpstreams,
		check:     checkSourceReplaced,
	},
	{
		name:      "ResponseRoutesCanBeAdded",
		statement: "a policy can add to its proxy's HandleResponse, and an error there is neither retried nor counted",
		neededBy:  withRetryMatch | withBrowser,
		check:     checkResponseRouteAdded,
	},
	{
		name:      "StreamCloseDelayCanBeChanged",
		statement: "a policy can set its proxy's StreamCloseDelay, and a copy of the proxy can still close the sockets",
		neededBy:  withKeptSockets,
		check:     checkStreamCloseDelayChanged,
	},
	{
		name:      "ErrorRoutesAreProvisionedLater",
		statement: "error routes are provisioned after ordinary ones, and a route loses its HandlersRaw when it is done",
		neededBy:  withErrorRoutes,
		check:     checkErrorRoutesOfSubroute,
		inspect:   inspectErrorRoutesOfServer,
	},
	{
		name:      "OptionalTransportMethodsAreKnown",
		statement: "Caddy's other transports have no optional method that the ring's wrapper does not pass on",
		neededBy:  withOtherCaddyTransport,
		inspect:   inspectTransportMethods,
	},

	// The loop of tries.
	{
		name:      "EveryTryReachesTransport",
		statement: "each selected try goes through Transport.RoundTrip, and counts on its upstream meanwhile",
		neededBy:  everyRing,
		check:     checkTriesReachTransport,
	},
	{
		name:      "RetryKeepsRequestPointer",
		statement: "Select gets the same request pointer for a retry, and another for another pass through a proxy",
		neededBy:  everyRing,
		check:     checkRequestPointer,
	},
	{
		name:      "VariablesLastForRequest",
		statement: "a variable that Select sets reaches the transport, a retry and earlier handlers, but no subrequest",
		neededBy:  everyRing,
		check:     checkVariables,
	},
	{
		name:      "NoUpstreamIsRetriedUnasked",
		statement: "Select is asked again after it has returned nil, whatever the retry matchers say",
		neededBy:  everyRing,
		check:     checkNoUpstreamRetried,
	},
	{
		name:      "DialErrorIsRetriedUnasked",
		statement: "a DialError is retried whatever the retry matchers say, and another error with its text is not",
		neededBy:  everyRing,
		check:     checkDialErrorRetried,
	},
	{
		name:      "RejectedResponseIsRetriedUncounted",
		statement: "a response that a retry matcher rejects is retried, and unlike an error is no passive failure",
		neededBy:  everyRing,
		check:     checkRejectedResponse,
	},
	{
		name:      "CanceledIsNeitherRetriedNorCounted",
		statement: "context.Canceled from the transport is not retried, and is no passive failure",
		neededBy:  everyRing,
		check:     checkCanceled,
	},
	{
		name:      "DialErrorsCanBeSorted",
		statement: "the HTTP transport reports a failed dial as a DialError, whose text ends with the cause",
		neededBy:  everyRing,
		check:     checkDialErrorTexts,
	},

	// Subrequests.
	{
		name:      "CopyOfProxyServes",
		statement: "a copy of a proxy serves with another policy and transport, and sends what that policy has edited",
		neededBy:  everyRing,
		check:     checkCopyServes,
	},
	{
		name:      "EarlierPlaceholderProviderWins",
		statement: "a replacer asks for values that were set, and then its providers in the order of their adding",
		neededBy:  everyRing,
		check:     checkProviderOrder,
	},

	// Private fields.
	{
		name:      "ContextListsLoadedModules",
		statement: "the private field moduleInstances of a context has the intercept handlers that are loaded",
		neededBy:  withBrowser,
		check:     checkInterceptFound,
	},
	{
		name:      "DeferredHeadersCanBeRead",
		statement: "a deferred header directive waits in the private fields headerOps and require of a writer",
		neededBy:  withBrowser,
		check:     checkDeferredHeaders,
	},

	// The rest have only their tests. Either the ring stays safe without them, or only a whole config can show them.
	{
		// Without it, every ring works out the placeholders that are otherwise on demand, and the checks log at debug level.
		name:      "ContextHasConfig",
		statement: "the private field cfg of a context has the config, with the JSON of the app that is being provisioned",
	},
	{
		// Without it, a ring in a named route is listed under another site.
		name:      "NamedRoutesAreProvisionedLast",
		statement: "a server provisions its named routes after all others",
	},
	{
		// Without it, a ring joins the running state only at its first request.
		name:      "OnlyRunningConfigEmitsStarted",
		statement: `a config emits "started", with no origin, when it runs, and not when it is validated`,
	},
	{
		// Without it, a ring compares the pool with its own at each request, as it does for a dynamic source.
		name:      "StaticPoolIsProxysOwnSlice",
		statement: "Select gets the very slice that is the proxy's Upstreams",
	},
	{
		// Without it, upstreams from DNS have no passive checks or request limit, and the log says so.
		// A check would leave its upstream in Caddy's admin API for an hour.
		name:      "DynamicUpstreamsAreSetUpInPlace",
		statement: "a proxy gives the very upstreams of its source their counts and limits before it asks its policy",
	},
	{
		// Without it, the ring retries by the rules of an older Caddy.
		name:      "RetryDefaultsAreKnown",
		statement: "lb_try_interval is 250ms by default, and without lb_retry_match only a GET is retried after an error",
	},
}
