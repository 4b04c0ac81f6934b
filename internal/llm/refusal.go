package llm

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/body"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/catalog"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/proxy"
)

// refuseModel returns the reply to a request that a verdict refuses. It names no server, and no model that the client may not see.
func (r *request) refuseModel(v verdict, notices *notices) *proxy.Reply {
	if refusal := v.servers.commonRefusal(); refusal != nil {
		return &proxy.Reply{Make: func() *http.Response { return passOn(refusal.Status, refusal.Header, refusal.Text) }}
	}
	if r.call.Model == "" {
		return r.refuseUnread()
	}
	notices.note(v.cause, r.call.Model, v.culprits)
	switch model := r.call.ModelAsSent; v.cause {
	case modelIsAway:
		return r.errorReply(http.StatusServiceUnavailable, fmt.Sprintf("The server with the model %q is away, or has been removed.", model))
	case listIsMissing:
		return r.errorReply(http.StatusServiceUnavailable,
			fmt.Sprintf("No server that is up has the model %q, and another has yet to list its own. Try again later.", model))
	default:
		message := fmt.Sprintf("The model %q was not found. The servers have: %s.", model, placement.Summary(v.servers.ownModels()))
		if v.cause == listsDiffer && v.servers.any(func(s known) bool { return s.List.MayBeOfLlamaServer() }) {
			message += " If they all run the same model, give them a common --alias, and they will answer to any name."
		}
		return r.errorReply(http.StatusNotFound, message)
	}
}

// refuseUnread is for a body whose model could not be read, in a pool where the model matters.
func (r *request) refuseUnread() *proxy.Reply {
	status := http.StatusRequestEntityTooLarge
	if errors.Is(r.unread, body.ErrNoMemory) {
		status = http.StatusServiceUnavailable
	}
	return r.errorReply(status, "The request's model could not be read from its body: "+r.unread.Error()+". Put the model first, or send less.")
}

// commonRefusal returns a server's refusal of the request's credentials, or nil if another server has accepted them.
func (servers survey) commonRefusal() (refusal *catalog.Refusal) {
	for _, s := range servers {
		if s.Refusal != nil {
			refusal = s.Refusal
		} else if s.IsOwn && !s.isAway {
			return nil
		}
	}
	return refusal
}

// ownModels returns the models that were listed for the request's credentials.
func (servers survey) ownModels() (models []string) {
	for _, s := range servers {
		if s.IsOwn {
			models = append(models, s.List.Listed...)
		}
	}
	slices.Sort(models)
	return slices.Compact(models)
}

func (r *request) errorReply(status int, message string) *proxy.Reply {
	return &proxy.Reply{Make: func() *http.Response { return r.errorResponse(status, message) }}
}

// errorResponse returns an error in the form of the request's API, so that its client shows the message.
func (r *request) errorResponse(status int, message string) *http.Response {
	type object = map[string]any
	kind, known := errorKinds[status]
	if !known {
		kind = errorKinds[http.StatusServiceUnavailable]
	}
	var content object
	switch path := r.exchange.HTTP.URL.Path; {
	case isOllamaPath(path):
		content = object{"error": message}
	case strings.Contains(path, "/v1/messages") || r.exchange.Header.Get("Anthropic-Version") != "":
		content = object{"type": "error", "error": object{"type": kind.anthropic, "message": message}}
	case strings.Contains(path, "/v1beta/models/") || strings.Contains(path, "/models/") && strings.HasSuffix(path, "Content"):
		content = object{"error": object{"code": status, "status": kind.gemini, "message": message}}
	default:
		content = object{"error": object{"type": kind.openAI, "code": kind.openAICode, "param": "model", "message": message}}
	}
	text, _ := json.Marshal(content)
	response := proxy.TextResponse(status, string(text))
	response.Header.Set("Content-Type", "application/json")
	return response
}

// errorKinds has each API's word for a status.
var errorKinds = map[int]struct{ openAI, openAICode, anthropic, gemini string }{
	http.StatusNotFound:              {"invalid_request_error", "model_not_found", "not_found_error", "NOT_FOUND"},
	http.StatusRequestEntityTooLarge: {"invalid_request_error", "request_too_large", "request_too_large", "INVALID_ARGUMENT"},
	http.StatusServiceUnavailable:    {"server_error", "model_unavailable", "api_error", "UNAVAILABLE"},
}
