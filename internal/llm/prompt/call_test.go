package prompt

import (
	"testing"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/jsonscan"
)

func TestOnlyInferenceIsRepeatable(t *testing.T) {
	const bare, named = `{"input": "yes"}`, `{"input": "yes", "model": "m"}`
	for _, c := range []struct {
		path, body string
		want       bool
	}{
		{"/surveys/7/responses", bare, false},
		{"/surveys/7/responses", named, false},
		{"/surveys/cars/responses", bare, false},
		{"/surveys/cars/responses", `{"input": "yes", "model": {"year": 1999}}`, false},
		{"/models/sedan/responses", bare, false},
		{"/courses/go/completions", bare, false},
		{"/sms/v1/messages", `{"messages": [{"to": "1"}]}`, false},
		{"/api/chat", `{"messages": ["hello"]}`, false},
		{"/v1/batches", named, false},
		{"/v1/responses", named, true},
		{"/llm/responses", named, true},
		{"/v1/messages", named, true},
		{"/api/chat", named, true},
		{"/v1/chat/completions", bare, true},
		{"/completion", bare, true},
		{"/openai/deployments/d/embeddings", bare, true},
		{"/v1beta/models/m:generateContent", bare, true},
	} {
		call := Read(jsonscan.New(jsonscan.Bytes(c.body)), c.path, func(error) bool { return false })
		if call.Repeatable != c.want {
			t.Errorf("%s with %s: repeatable is %v", c.path, c.body, call.Repeatable)
		}
		if call.Prompt == nil {
			t.Errorf("%s with %s has lost its key", c.path, c.body)
		}
	}
}
