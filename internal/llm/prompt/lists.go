package prompt

import (
	"cmp"
	"encoding/json"
	"slices"
	"strings"
)

// MaxList is the size of the longest list of models that is read.
const MaxList = 4 << 20

// ListPaths has where servers list their models: in OpenAI's form, and in Ollama's.
var ListPaths = []string{"/v1/models", "/api/tags"}

// BaseOf returns the start of a path, before the API's own part.
func BaseOf(path string) string {
	for _, start := range [...]string{"/v1/", "/v1beta/", "/api/"} {
		if base, _, found := strings.Cut(path, start); found {
			return base
		}
	}
	return ""
}

type listed struct {
	ID, Name string
	Aliases  []string
}

// ParseModels returns nil for a text that is no list.
func ParseModels(text []byte) []string {
	var list struct {
		Object       string
		Data, Models []listed
	}
	// An Ollama with no models yet has null for its data.
	if json.Unmarshal(text, &list) != nil || list.Data == nil && list.Models == nil && list.Object != "list" {
		return nil
	}
	names := []string{}
	for _, entry := range slices.Concat(list.Data, list.Models) {
		for _, name := range append(entry.Aliases, cmp.Or(entry.ID, entry.Name)) {
			if name != "" && len(name) <= maxModel {
				names = append(names, ModelName(name))
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// ParseSlots reads llama-server's /props, and gives 0 for any other text.
func ParseSlots(text []byte) int {
	var props struct {
		Slots int `json:"total_slots"`
	}
	_ = json.Unmarshal(text, &props)
	return max(props.Slots, 0)
}

// MergeLists joins the servers' lists, with each model once and all that its server says of it. It returns nil if none is a list.
func MergeLists(texts [][]byte) []byte {
	var merged map[string]json.RawMessage
	entries, seen := map[string][]json.RawMessage{}, map[[2]string]bool{}
	for _, text := range texts {
		var fields map[string]json.RawMessage
		if ParseModels(text) == nil || json.Unmarshal(text, &fields) != nil {
			continue
		}
		if merged == nil {
			merged = fields
		}
		for _, field := range [...]string{"data", "models"} {
			var all []json.RawMessage
			_ = json.Unmarshal(fields[field], &all)
			for _, raw := range all {
				var entry listed
				_ = json.Unmarshal(raw, &entry)
				id := [2]string{field, cmp.Or(entry.ID, entry.Name)}
				if !seen[id] {
					seen[id], entries[field] = true, append(entries[field], raw)
				}
			}
		}
	}
	if merged == nil {
		return nil
	}
	for field, all := range entries {
		merged[field], _ = json.Marshal(all)
	}
	text, _ := json.Marshal(merged)
	return text
}
