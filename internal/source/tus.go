package source

import (
	"net/http"
	"net/url"
	"path"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// tusPrefix is the path that uploads are under, with a slash at each end. As in tusd, an upload's
// id is all that follows its first occurrence, so a server may be mounted deeper and an id may have slashes.
type tusPrefix string

func tus(s Source, _ Options) protocol {
	prefix := tusPrefix(s.Prefix)
	return protocol{
		places: []place{
			{read: prefix.upload, ambiguous: true},
			{read: prefix.parentUpload, ambiguous: true},
			{read: prefix.upload, when: prefix.owns},
			{read: prefix.firstPart},
			{read: uploader, when: prefix.createsPart, ambiguous: true},
		},
		rules:         []Rule{{in: "header", name: "Location", extract: prefix.uploadAt, when: prefix.creates}},
		endedByDelete: true,
	}
}

// speaksTus holds for tus 1.0 and for the IETF's draft. A download has neither header.
func speaksTus(r *http.Request) bool {
	return r.Header["Tus-Resumable"] != nil || r.Header["Upload-Draft-Interop-Version"] != nil
}

// owns tells an upload from a page that has the prefix in the middle of its path.
func (p tusPrefix) owns(r *http.Request) bool {
	return speaksTus(r) || strings.HasPrefix(r.URL.Path, string(p))
}

func (p tusPrefix) creates(r *http.Request) bool {
	if r.Method != http.MethodPost {
		return false
	}
	folder := strings.TrimSuffix(r.URL.Path, "/") + "/"
	return folder == string(p) || speaksTus(r) && strings.Contains(folder, string(p))
}

func (p tusPrefix) createsPart(r *http.Request) bool {
	return r.Header.Get("Upload-Concat") == "partial" && p.creates(r)
}

// uploader is the key of the requests that create the parts of a parallel upload. One
// backend must have all parts to join them, and they have nothing in common but their client.
func uploader(r *http.Request) string {
	return "tus client " + strconv.FormatUint(clientOf(r, r.Header), 16)
}

func (p tusPrefix) upload(r *http.Request) string {
	_, id, _ := strings.Cut(r.URL.Path, string(p))
	return strings.Trim(id, "/")
}

// parentUpload reads a path that leads below an upload, such as /files/ID/thumbnail.
func (p tusPrefix) parentUpload(r *http.Request) string {
	id, _, below := strings.Cut(p.upload(r), "/")
	if !below {
		return ""
	}
	return id
}

// firstPart reads the request that joins the parts of a parallel upload.
func (p tusPrefix) firstPart(r *http.Request) string {
	parts, final := strings.CutPrefix(r.Header.Get("Upload-Concat"), "final;")
	if !final {
		return ""
	}
	first, _, _ := strings.Cut(strings.TrimSpace(parts), " ")
	return p.uploadAt(r, first)
}

// uploadAt returns the id that upload will read when the client of r asks for a URL.
func (p tusPrefix) uploadAt(r *http.Request, location string) string {
	asked := r.URL
	if original, known := r.Context().Value(caddyhttp.OriginalRequestCtxKey).(http.Request); known {
		asked = original.URL
	}
	reference, err := url.Parse(location)
	if err != nil || reference.Path == "" {
		return ""
	}
	target := asked.ResolveReference(reference).Path
	// What handle_path has taken from this request's path, it will take from that one's.
	mount, stripped := strings.CutSuffix(strings.TrimSuffix(asked.Path, "/"), strings.TrimSuffix(r.URL.Path, "/"))
	if stripped && strings.HasPrefix(target, mount+"/") {
		target = target[len(mount):]
	}
	_, id, found := strings.Cut(target, string(p))
	if !found {
		// The backend has a path of its own, which header_down may yet replace.
		id = path.Base(target)
	}
	return strings.Trim(id, "/")
}
