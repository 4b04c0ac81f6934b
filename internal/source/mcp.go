package source

import (
	"encoding/base64"
	"net/http"
	"regexp"
	"slices"
	"strings"
)

const mcpSessionHeader = "Mcp-Session-Id"

var (
	// mcpEndpoint is the first event of the older SSE transport, with the URL that the client is to post to.
	mcpEndpoint = regexp.MustCompile(`(?m)^data: ?\S*[?&]session(?:Id|_id|id)=([^&\s]+)`)
	mcpTask     = regexp.MustCompile(`"taskId"\s*:\s*"((?:[^"\\]|\\.)+)"`)
)

func mcp(_ Source, o Options) protocol {
	// A stream can have only one backend, so the first task decides.
	firstTask := jsonReader(o.MaxBody, valueAt([]string{"params", "notifications", "taskIds", "0"}))
	sessionless := func(r *http.Request) bool { return r.Header.Get(mcpSessionHeader) == "" }
	opensEvents := func(r *http.Request) bool { return sessionless(r) && asksForEvents(r) }
	mayStartTask := func(r *http.Request) bool { return sessionless(r) && r.Method == http.MethodPost }
	return protocol{
		places: []place{
			{read: headerReader(mcpSessionHeader, false)},
			// The SDKs for TypeScript, Python and Go each spell it in their own way.
			{read: queryReader("sessionId")},
			{read: queryReader("session_id")},
			{read: queryReader("sessionid"), ambiguous: true},
			{read: mcpTaskName},
			{read: firstTask, when: isMCPListen, inBody: true},
		},
		rules: []Rule{
			{in: "header", name: mcpSessionHeader},
			{in: "body", pattern: mcpEndpoint, sentAs: inQuery, when: opensEvents},
			{in: "body", pattern: mcpTask, yields: true, when: mayStartTask},
		},
		endedByDelete: true,
	}
}

// isMCPListen holds for the one POST that is a stream.
func isMCPListen(r *http.Request) bool {
	return slices.Contains(r.Header["Mcp-Method"], "subscriptions/listen")
}

func mcpTaskName(r *http.Request) string {
	if !strings.HasPrefix(r.Header.Get("Mcp-Method"), "tasks/") {
		return ""
	}
	name := r.Header.Get("Mcp-Name")
	// A client wraps a value that a header could not hold as it is.
	encoded, wrapped := strings.CutPrefix(name, "=?base64?")
	if !wrapped {
		return name
	}
	decoded, err := base64.StdEncoding.DecodeString(strings.TrimSuffix(encoded, "?="))
	if err != nil {
		return name
	}
	return string(decoded)
}
